"""The commands: options in, one call out."""
