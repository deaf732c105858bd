"""Turns flags into a checked plan and keeps the server's processes alive. Never imports torch."""
