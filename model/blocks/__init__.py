"""Training a block head: all blocks of a pack in one pass."""
