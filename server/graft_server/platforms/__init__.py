"""The machine that a rank runs on: its devices, memory and threads."""
