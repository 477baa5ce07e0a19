"""Running the target over the samples and storing its hidden states."""
