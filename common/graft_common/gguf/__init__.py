"""What the launcher and the shards both know of GGUF files."""
