"""Reading users' audio. Nothing is imported here, so that `train` can cut windows without PyAV."""
