"""The speculative decoder, its reports, engine checks and publishing."""
