"""What a conversation holds: its messages, tools and reasoning."""
