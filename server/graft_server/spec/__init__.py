"""A model's architecture as plain data."""
