"""From recordings to scores, with any model."""
