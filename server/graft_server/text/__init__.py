"""Tokenizers, chat templates and stop tokens, resolved for the router as transformers resolves them."""
