"""Getting the most from a CPU or a GPU, and finding out what it can run."""
