"""Heads on disk, in our spelling and in other trainers'."""
