"""Quantized checkpoints and --quantize, all reduced to the kernels' few packed layouts."""
