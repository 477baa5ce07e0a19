"""RoPE, MLA, the draft head, its TTT unroll and its files."""
