"""Ranks, and how they exchange gradients and weights."""
