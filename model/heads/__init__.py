"""The draft heads' mathematics, with one file for each kind."""
