"""What `train` and `export` leave on disk, and scoring windows with either."""
