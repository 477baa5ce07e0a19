"""What more data would buy, extrapolated from heads that were trained on parts of it."""
