"""What a row means: its messages, tools and reasoning."""
