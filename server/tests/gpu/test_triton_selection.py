"""Which kernels and types real devices get, and what happens when they do not work."""

import pytest
import torch

from graft_common.errors import RefusalError
from graft_server.kernels.selection import selector
from graft_server.kernels.selection.candidates import Candidates, DeviceTraits, candidates
from graft_server.platforms.gpus import GpuSurvey, gpu_fault
from harness.gpu import DEVICE, DTYPES

TRITON, REFERENCE = ["triton", "reference"], ["reference"]
CUDA_13 = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120")
CUDA_12_6 = ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")


@pytest.mark.parametrize(
    ("card", "capability", "shared_kib", "names", "for_bfloat16"),
    [
        ("V100", (7, 0), 96, REFERENCE, torch.float32),
        ("T4", (7, 5), 64, REFERENCE, torch.float32),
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
    assert len(chosen.notices) == 2 * (names == REFERENCE)
    assert candidates("reference", traits, torch.float16) == Candidates(REFERENCE, torch.float16, [])


@pytest.mark.parametrize(
    "traits", [DeviceTraits((7, 5), 2**16), DeviceTraits((9, 0), 2**16), DeviceTraits(cpu_variants=("avx2",))]
)
def test_triton_is_refused_where_it_cannot_run(traits):
    with pytest.raises(RefusalError, match=r"--kernels triton cannot run.*reference"):
        candidates("triton", traits, torch.float16)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_kernels_pass_their_self_test(dtype):
    chosen = selector.choose_kernels("triton", DEVICE, dtype, 1)
    assert (chosen.kernels.name, chosen.notices) == ("triton", [])


def test_a_kernel_that_does_not_compile_falls_back_with_its_cause(monkeypatch):
    from graft_server.kernels.triton.ops import pointwise

    def fail(*_):
        raise RuntimeError("Failed to find C compiler.\nAnd a traceback")

    monkeypatch.setattr(pointwise, "embed", fail)
    monkeypatch.setattr(selector, "read_traits", lambda _: DeviceTraits((8, 9), 99 * 1024))
    chosen = selector.choose_kernels("auto", DEVICE, torch.float16, 1)
    assert chosen.kernels.name == "reference"
    assert chosen.notices[0] == "triton is not used: it does not run (Failed to find C compiler.)."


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
