"""The C++ kernels of `server/csrc`, built once for each instruction set."""
