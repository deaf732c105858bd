"""Which builds of the C++ kernels a CPU can run."""

from collections.abc import Mapping

AVX2 = ("avx2", "fma3", "f16c")
AVX512 = (*AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# Fastest first, with the features as torch names them.
REQUIRED_FEATURES = {
    "avx512bf16": (*AVX512, "avx512_bf16", "avx512_vnni"),
    "avx512": AVX512,
    "avx2": AVX2,
    "neondot": ("neon", "dot"),
    "neon": ("neon",),
}


def runnable_variants(features: Mapping[str, object]) -> list[str]:
    return [variant for variant, required in REQUIRED_FEATURES.items() if all(map(features.get, required))]
