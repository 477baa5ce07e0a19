"""Shipped recipes, accelerate configs and sample data."""
