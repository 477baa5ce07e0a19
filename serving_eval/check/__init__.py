"""`eagle3-mla check`: what each engine makes of a head, and how to repair it."""
