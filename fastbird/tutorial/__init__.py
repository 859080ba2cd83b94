"""The demo: generated calls, and the whole chain run on them."""
