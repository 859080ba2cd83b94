"""Shard sets: WebDataset tars with an index that makes a crop one small read."""
