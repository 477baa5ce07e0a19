"""Whether a head is better than another: paired differences, and what could make them mislead."""
