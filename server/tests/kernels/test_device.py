"""The choice of kernels, threads and memory."""

import pytest
import torch

from graft_common.errors import RefusalError
from graft_server.kernels.cpu.backend import CpuKernels
from graft_server.kernels.cpu.variants import runnable_variants
from graft_server.kernels.selection.selector import choose_kernels
from graft_server.platforms.device import free_memory, thread_count
from harness.driver import CPU_KERNELS

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("features", "variants"),
    [
        ("sse4_2 avx", []),
        ("avx2 fma3 f16c", ["avx2"]),
        ("avx2 fma3 f16c avx512_f avx512_cd", ["avx2"]),
        ("avx2 fma3 f16c avx512_f avx512_bw avx512_dq avx512_vl", ["avx512", "avx2"]),
        ("neon sve", ["neon"]),
    ],
)
def test_variants_follow_the_cpus_features(features, variants):
    assert runnable_variants(dict.fromkeys(features.split(), True)) == variants


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_fastest_native_variant_is_the_default(dtype):
    choice = choose_kernels("auto", CPU, dtype, 1)
    assert (choice.kernels.name, choice.notices) == (CPU_KERNELS[0], [])


def test_a_wrong_kernel_falls_back_with_its_cause_unless_it_was_named(monkeypatch):
    monkeypatch.setattr(CpuKernels, "activate", lambda self, *_: self.sequence([]))
    choice = choose_kernels("auto", CPU, torch.float32, 1)
    assert choice.kernels.name == "reference"
    assert "its activation kernel differs" in choice.notices[0]
    with pytest.raises(RefusalError, match="its activation kernel differs"):
        choose_kernels("cpu", CPU, torch.float32, 1)


def test_an_unknown_back_end_is_refused_with_those_that_run():
    with pytest.raises(RefusalError, match=f"Use one of: auto, cpu, {CPU_KERNELS[0]}"):
        choose_kernels("cpu-riscv", CPU, torch.float32, 1)


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "9000", "memory.stat": "anon 2000\nfile 5000"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9000",
            "memory/memory.stat": "total_cache 5000\ntotal_rss 2000",
        },
    ],
)
def test_a_cgroup_limits_threads_and_memory(tmp_path, monkeypatch, files):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (thread_count(1, tmp_path), free_memory(CPU, tmp_path)) == (1, 7000)
