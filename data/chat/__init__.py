"""From a conversation to tokens and a loss mask, through the target's own chat template."""
