"""What runs the target during capture."""
