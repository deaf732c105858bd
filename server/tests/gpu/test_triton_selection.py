"""Which kernels and types real devices get, and what happens when they do not work."""

from dataclasses import replace

import pytest
import torch

from graft_common.errors import RefusalError
from graft_server.kernels.selection import selector
from graft_server.kernels.selection.candidates import Candidates, DeviceTraits, candidates, default_dtype
from graft_server.kernels.selection.cases import LIKE_A_MODEL, SMALL, Cases
from graft_server.kernels.selection.self_test import self_test
from graft_server.kernels.selection.triton_setup import untested_setup
from graft_server.kernels.triton import linear
from graft_server.kernels.triton.kernel_names import KERNEL_NAMES
from graft_server.kernels.triton.ops import pointwise
from graft_server.kernels.triton.tuning import Tile, Tuning
from graft_server.platforms.gpus import GpuSurvey, gpu_fault
from harness.gpu import ALL_CASES, DEVICE, DTYPES, ON_GPU, triton_setup

TRITON, REFERENCE = ["triton", "reference"], ["reference"]
CUDA_13 = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120")
CUDA_12_6 = ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")


@pytest.mark.parametrize(
    ("card", "capability", "shared_kib", "names", "for_bfloat16"),
    [
        ("V100", (7, 0), 96, REFERENCE, torch.float32),
        ("T4", (7, 5), 64, TRITON, torch.float32),
        ("A100", (8, 0), 163, TRITON, torch.bfloat16),
        ("A10G", (8, 6), 99, TRITON, torch.bfloat16),
        ("Jetson Orin", (8, 7), 163, TRITON, torch.bfloat16),
        ("L4", (8, 9), 99, TRITON, torch.bfloat16),
        ("H100", (9, 0), 227, TRITON, torch.bfloat16),
        ("B200", (10, 0), 227, TRITON, torch.bfloat16),
        ("RTX 5090", (12, 0), 99, TRITON, torch.bfloat16),
    ],
)
def test_real_gpus(card, capability, shared_kib, names, for_bfloat16):
    traits = DeviceTraits(capability, shared_kib * 1024)
    chosen = candidates("auto", traits, torch.bfloat16)
    assert (chosen.names, chosen.dtype) == (names, for_bfloat16)
    assert len(chosen.notices) == (names == REFERENCE) + (for_bfloat16 != torch.bfloat16)
    assert candidates("reference", traits, torch.float16) == Candidates(REFERENCE, torch.float16, [])


@pytest.mark.parametrize(
    "traits", [DeviceTraits((7, 0), 2**16), DeviceTraits((9, 0), 2**16), DeviceTraits(cpu_variants=("avx2",))]
)
def test_triton_is_refused_where_it_cannot_run(traits):
    with pytest.raises(RefusalError, match=r"--kernels triton cannot run.*reference"):
        candidates("triton", traits, torch.float16)


@pytest.mark.parametrize(
    ("capability", "model_type", "dtype"),
    [
        ((7, 5), "mixtral", torch.float16),
        ((7, 5), "gemma3_text", torch.float32),
        ((8, 6), "mixtral", torch.bfloat16),
    ],
)
def test_a_t4_serves_in_float16_unless_the_family_overflows_it(capability, model_type, dtype):
    traits = DeviceTraits(capability, 99 * 1024)
    assert candidates("auto", traits, default_dtype(torch.bfloat16, model_type, traits)).dtype == dtype


@pytest.mark.parametrize("dtype", DTYPES if ALL_CASES else DTYPES[-1:], ids=str)
def test_the_kernels_pass_their_self_test(dtype):
    chosen = selector.choose_kernels("triton", DEVICE, dtype, 1)
    assert (chosen.kernels.name, chosen.notices) == ("triton", [])


@pytest.mark.skipif(ON_GPU, reason="there the self-test has these sizes anyway")
@pytest.mark.parametrize("dtype", DTYPES if ALL_CASES else DTYPES[-1:], ids=str)
@pytest.mark.parametrize("name", KERNEL_NAMES if ALL_CASES else ["rope", "prefill_attention", "sampling"])
def test_the_self_test_passes_at_the_sizes_that_a_gpu_gets(name, dtype):
    setup = triton_setup(dtype, interpreted=True)
    if name in setup.disabled:
        pytest.skip("Only some GPUs get this kernel")
    assert setup.fault_of(name, frozenset(), LIKE_A_MODEL) is None


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("embedding", "ops.pointwise.embed"),
        ("norm", "ops.pointwise.normalize"),
        ("activation", "ops.pointwise.gate"),
        ("rope", "backend.rope_and_cache"),
        ("decode_attention", "ops.attention.Attention._attend_short_spans"),
        ("prefill_attention", "ops.attention.Attention._attend_long_rows"),
        ("sdpa", "ops.attention.attend_long_rows"),
        ("cublas", "linear.Linear.dense_matmul"),
        ("matmul", "linear.matmul"),
        ("quantized_matmul", "linear.matmul"),
        ("dequantize", "linear.dequantize"),
        ("scaled_mm", "linear.scaled_mm"),
        ("lora", "linear.add_lora"),
        ("routing", "moe.experts.combine"),
        ("grouped_mm", "moe.experts.Experts._through_grouped_mm"),
        ("convolution", "backend.causal_conv1d"),
        ("scan", "ops.recurrent.Scan.__call__"),
        ("sampling", "ops.sampling.filter_logits"),
    ],
)
def test_the_self_test_reaches_each_kernel(monkeypatch, name, function):
    def fail(*_):
        raise RuntimeError(name)

    monkeypatch.setattr(f"graft_server.kernels.triton.{function}", fail)
    # The small cases are quicker, but too small for FP8 tensor cores.
    sizes = LIKE_A_MODEL if name == "scaled_mm" else SMALL
    fault = triton_setup(torch.float16, interpreted=not ON_GPU).fault_of(name, frozenset(), sizes)
    assert fault == f"it does not run ({name})"


def test_a_kernel_that_is_wrong_or_does_not_compile_falls_back_alone(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler.\nAnd a traceback")

    monkeypatch.setattr(pointwise, "embed", fail)
    monkeypatch.setattr(pointwise, "gate", fail)
    monkeypatch.setattr(linear, "add_lora", lambda *_: None)
    untested = set(KERNEL_NAMES) - {"embedding", "norm", "activation", "lora"}
    monkeypatch.setenv("GRAFT_DISABLED_KERNELS", ",".join(untested))
    chosen = selector.choose_kernels("triton", DEVICE, torch.float16, 1)
    assert chosen.kernels._disabled == set(KERNEL_NAMES) - {"norm"}
    assert chosen.notices[0] == (
        "Slower code replaces the GPU kernels embedding, activation: "
        "it does not run (Failed to find C compiler.)."
    )
    assert "the GPU kernel lora: its lora kernel differs from plain torch" in chosen.notices[1]
    assert self_test(chosen.kernels, torch.float16, [Cases.embedding, Cases.activation, Cases.lora]) is None


def test_a_kernel_that_breaks_the_device_is_named_with_the_way_out(monkeypatch):
    def fail(*_, **__):
        monkeypatch.setattr(torch, "ones", fail)
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(pointwise, "embed", fail)
    monkeypatch.setenv("GRAFT_DISABLED_KERNELS", "scan")
    with pytest.raises(RefusalError, match=r"kernel embedding .*illegal.*KERNELS=embedding,scan,"):
        selector.choose_kernels("auto" if ON_GPU else "triton", DEVICE, torch.float16, 1)


def test_settings_that_cannot_be_used_are_refused_or_reported(monkeypatch, tmp_path):
    traits, path = DeviceTraits((9, 0), 2**18, name="NVIDIA H100"), tmp_path / "tuning.json"
    monkeypatch.setenv("GRAFT_GPU_TUNING", str(path))
    Tuning("NVIDIA H100", {"matmul/16": Tile(16, 32, 256, 4, 5)}).write(path)
    assert untested_setup(DEVICE, traits, torch.float16).tiles.matmul(3, False) == (16, 32, 256, 4, 5)
    (notice,) = untested_setup(DEVICE, replace(traits, name="NVIDIA L4"), torch.float16).notices
    assert "it is for NVIDIA H100" in notice
    monkeypatch.setenv("GRAFT_DISABLED_KERNELS", "lora,flash")
    with pytest.raises(RefusalError, match=r"names flash.*Use some of: embedding"):
        untested_setup(DEVICE, traits, torch.float16)
    path.write_text("[]")
    with pytest.raises(RefusalError, match="not a tuning file"):
        untested_setup(DEVICE, traits, torch.float16)


@pytest.mark.parametrize(
    ("survey", "fault"),
    [
        (GpuSurvey(False), None),
        (GpuSurvey(True, ((8, 9),), torch_targets=CUDA_13), None),
        (GpuSurvey(True, ((12, 1),), torch_targets=CUDA_13), None),
        (
            GpuSurvey(True, driver=(12, 4), torch_cuda="13.0"),
            "up to CUDA 12.4 and torch needs 13.0. Install torch's CUDA 12",
        ),
        (GpuSurvey(True, driver=(11, 8), torch_cuda="12.8"), "Update the driver"),
        (GpuSurvey(True, driver=(13, 0)), "built without CUDA. Install torch's CUDA 13"),
        (GpuSurvey(True, torch_cuda="13.0"), "libcuda does not load"),
        (GpuSurvey(True, complaint="error 802", driver=(13, 0), torch_cuda="13.0"), "error 802"),
        (GpuSurvey(True, ((7, 0),), torch_targets=CUDA_13), "Install torch's CUDA 12.6"),
        (GpuSurvey(True, ((12, 0),), torch_targets=CUDA_12_6), "Install torch's CUDA 13"),
    ],
)
def test_an_unusable_gpu_is_refused_with_the_build_that_fits(survey, fault):
    found = gpu_fault(survey, rank=0, required=False)
    assert found is None if fault is None else fault in found and found.endswith("use --device cpu.")


def test_a_missing_gpu_is_refused_where_one_is_needed():
    assert "finds no GPU" in gpu_fault(GpuSurvey(False), rank=0, required=True)
    assert "Lower --num-shard" in gpu_fault(
        GpuSurvey(True, ((9, 0),), torch_targets=CUDA_13), 1, required=False
    )
