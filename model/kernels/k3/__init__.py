"""Kimi-K3's operations. None has a gradient."""
