"""From an adapter's changes to one rank's LoRA weights."""
