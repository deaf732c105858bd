"""The kernels beside torch at the shapes of real models, for which Triton compiles other code."""

import pytest
import torch
from benchmarks.gpu.card import Card
from benchmarks.gpu.kernels import KernelJobs
from benchmarks.gpu.models import model_config

from harness.gpu import DEVICE, DTYPES, ON_GPU, triton_setup

pytestmark = pytest.mark.skipif(not ON_GPU, reason="too slow for the interpreter, which runs them tiny")

SHAPES = {
    "Mixtral-8x7B": {"num_local_experts": 4},
    "Qwen3-30B-A3B": {
        "hidden_size": 2048, "intermediate_size": 768, "num_key_value_heads": 4, "head_dim": 128,
        "num_local_experts": 128, "num_experts_per_tok": 8, "vocab_size": 151936,
    },
    "Qwen2.5-0.5B": {
        "hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2,
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("rows", "length", "context"), [(1, 1, 5000), (32, 1, 700), (128, 1, 300), (1, 1111, 1111)]
)
@pytest.mark.parametrize("model", SHAPES)
def test_kernels_agree_with_torch(model, rows, length, context):
    dtype, spec = DTYPES[-1], model_config("mixtral", **SHAPES[model]).spec
    errors = {}
    for name, make in KernelJobs(Card(DEVICE, dtype, 0, 0), triton_setup(dtype), spec, rows, length, context):
        job = make()
        if not job.is_right(error := job.error(), dtype):
            errors[name] = error
        del job
    torch.cuda.empty_cache()
    assert not errors
