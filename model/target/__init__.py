"""A small runtime for target models: static shapes, tree masks, one layer at a time."""
