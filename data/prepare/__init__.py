"""The prepare stage, which writes the token store."""
