"""What differs between the architectures of targets, with one file for each family."""
