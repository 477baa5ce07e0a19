"""Images: their ids among a prompt's tokens, a target's processor, and its vision tower."""
