"""The integer products on Arm, under QEMU. It needs Debian's g++-aarch64-linux-gnu and qemu-user."""

import struct
import subprocess
from pathlib import Path

import pytest
import torch

from graft_server.kernels.quantized import BITS, GROUP_UNIT, INTEGER_KINDS, K_KINDS, Quantized, pack
from graft_server.kernels.reference import ReferenceKernels
from harness.batches import Row, prepare

SOURCES = Path(__file__).parents[1]
# The compiler's flags, and a processor that has no more than those.
VARIANTS = {"neon": ([], "cortex-a53"), "neondot": (["-march=armv8.2-a+dotprod"], "neoverse-n1")}
OUTPUTS, INPUTS, ROWS = 83, 512, 15


@pytest.fixture(scope="module", params=VARIANTS)
def program(request, tmp_path_factory):
    (flags, processor), built = VARIANTS[request.param], tmp_path_factory.mktemp("arm") / "matmul"
    files = ["tests/matmul_main.cpp", "base/thread_pool.cpp", "ops/linear.cpp", *SOURCES.glob("matmul/*.cpp")]
    options = ["-std=c++20", "-O3", "-ffp-contract=off", "-static", "-I.", f"-DGRAFT_VARIANT={request.param}"]
    subprocess.run(["aarch64-linux-gnu-g++", *options, *flags, *files, "-o", built], cwd=SOURCES, check=True)
    return ["qemu-aarch64", "-cpu", processor, built]


def emulated(program, matrix, x):
    header = torch.tensor(
        [list(INTEGER_KINDS).index(matrix.kind), OUTPUTS, INPUTS, len(x)], dtype=torch.int32
    )
    tensors = header, matrix.codes, matrix.scales, matrix.mins, matrix.multipliers, x
    arrays = [b"" if each is None else each.numpy().tobytes() for each in tensors]
    written = b"".join(struct.pack("<q", len(each)) + each for each in arrays)
    out = subprocess.run(program, input=written, capture_output=True, check=True, timeout=60).stdout
    return torch.frombuffer(bytearray(out), dtype=torch.float32).view(len(x), OUTPUTS)


@pytest.mark.parametrize("kind", INTEGER_KINDS)
@pytest.mark.parametrize("extreme", [False, True])
def test_products_equal_the_reference_in_any_batch(program, kind, extreme):
    torch.manual_seed(0)
    levels, groups = 2 ** INTEGER_KINDS[kind], INPUTS // GROUP_UNIT
    codes, x = torch.randint(levels, (OUTPUTS, INPUTS), dtype=torch.uint8), torch.randn(ROWS, INPUTS)
    if extreme:
        # The largest products, all of one sign, so that a sum that saturated would show.
        codes, x = (codes[:, :1] % 2 * (levels - 1)).repeat(1, INPUTS), x[:, :1].sign().repeat(1, INPUTS)
    scales, mins = (torch.rand(2, OUTPUTS, 2) / 1000).half().float().repeat_interleave(groups // 2, dim=2)
    multipliers = torch.randint(64, (OUTPUTS, groups, 2), dtype=torch.int8) if kind in K_KINDS else None
    mins = mins if kind in ("q4k", "q5k") else None
    matrix = Quantized(kind, pack(codes, BITS[kind]), scales, None, INPUTS, None, mins, multipliers)

    reference, expected = ReferenceKernels(x.device, torch.float32), torch.empty(ROWS, OUTPUTS)
    linear = reference.linear(x, reference.pack_weight([matrix], None, 0), expected)
    linear(prepare(reference, [Row([0] * ROWS, 0, [], None)]))
    together = emulated(program, matrix, x)
    torch.testing.assert_close(together, expected, atol=2e-4, rtol=1e-5)
    assert torch.equal(together[-1:], emulated(program, matrix, x[-1:]))
