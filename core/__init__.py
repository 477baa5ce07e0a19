"""Train EAGLE-3 draft heads with MLA attention for Kimi and DeepSeek models."""
