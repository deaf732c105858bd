"""The adapters' immutable copies on this node's disk."""
