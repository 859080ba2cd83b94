"""Recipes: everything that defines a training run, apart from paths and devices."""
