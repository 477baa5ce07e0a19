"""The head that a run starts from."""
