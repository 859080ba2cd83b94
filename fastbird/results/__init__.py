"""What can be learnt from stored scores."""
