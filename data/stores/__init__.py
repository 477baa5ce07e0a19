"""What the stages leave on disk for each other."""
