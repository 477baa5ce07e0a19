"""Reading users' files and recognising the conversations in them."""
