"""A shard: runs the steps that the router gives it on its slice of the model."""
