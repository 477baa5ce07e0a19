"""The pilot: small runs on parts of the data, which say what the whole would buy."""
