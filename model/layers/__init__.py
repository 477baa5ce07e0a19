"""The modules that heads and targets share."""
