"""The training-time test (TTT): several draft steps, unrolled on the true tokens."""
