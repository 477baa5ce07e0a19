"""Listing, verifying and pruning a store as a whole: its features, rolling windows and shared answers."""
