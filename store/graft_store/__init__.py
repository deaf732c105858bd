"""Gets files onto this node: the base model for the launcher, and adapters in a process of its own."""
