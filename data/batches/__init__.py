"""From stored samples to what an optimizer step reads."""
