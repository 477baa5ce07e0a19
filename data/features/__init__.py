"""The target's hidden states for a sample, wherever they come from."""
