"""The layers that only Kimi-K3 has. They run whole sequences, and do not decode."""
