"""Losses, optimizers, the training loop, checkpoints and tracking."""
