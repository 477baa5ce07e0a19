"""What data of any size will give as tokens, told from a sample of its rows."""
