"""From a shard set to batches on the device."""
