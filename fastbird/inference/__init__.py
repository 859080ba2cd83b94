"""Running an exported model over audio files, without torch."""
