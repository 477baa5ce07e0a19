"""Replacing the answers in conversations with the target's own."""
