"""Finding the conversation in a row, a request log or a transcript."""
