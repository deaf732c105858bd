"""What the operator has asked for: the flags, the environment, and their checks."""
