"""The parts of a model. Each describes its weights first, and later binds them to kernels."""
