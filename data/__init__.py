"""From users' rows to packed training batches."""
