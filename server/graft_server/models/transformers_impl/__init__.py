"""Serves any decoder through transformers' own modelling code, on Graft's linear layers."""
