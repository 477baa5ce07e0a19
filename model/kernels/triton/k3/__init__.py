"""Fused versions of Kimi-K3's operations."""
