"""Compares every causal family in transformers with PEFT, on tiny models."""
