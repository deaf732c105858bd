"""One small interface, and the back ends that implement it."""
