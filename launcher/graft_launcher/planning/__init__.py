"""From the configuration and the shards' descriptions to one plan for all ranks."""
