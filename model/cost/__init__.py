"""The cost model: what a GPU sustains, and how long work takes at those rates."""
