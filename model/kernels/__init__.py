"""Functions over tensors: each operation has a plain version, and may have faster ones."""
