"""This node's child processes: how each is started, reached and ended."""
