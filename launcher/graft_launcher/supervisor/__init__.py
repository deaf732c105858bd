"""Keeps a running server's processes alive."""
