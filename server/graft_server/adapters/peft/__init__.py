"""Reads an adapter's files as PEFT does, into the changes that they make to a whole model."""
