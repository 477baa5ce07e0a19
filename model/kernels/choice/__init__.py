"""Which version of each operation runs: the plain one, or a candidate that agrees with it and is faster."""
