"""`eagle3-mla export` and `eagle3-mla push`."""
