"""The commands that run a model or a run over audio. With a model, they need no torch."""
