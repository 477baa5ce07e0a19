"""Generating text with a target."""
