"""From an adapter's files to the one form that the kernels know."""
