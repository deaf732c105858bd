"""The kernels for NVIDIA GPUs. Nothing imports them, or Triton, until they are chosen."""

import os

# Triton 3.10 stops fusing multiplies and adds unless asked to, and 3.9 warns of that.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
