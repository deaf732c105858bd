"""Each GGUF type against the `gguf` package, and its integer products against the reference."""

import gguf
import pytest
import torch

from graft_common.gguf.header import QUANTIZED_TYPES
from graft_server.kernels.cpu.backend import CpuKernels
from graft_server.kernels.reference import ReferenceKernels
from graft_server.weights.quantization.gguf import BLOCK_TYPES, unpack_blocks
from harness.batches import Row, prepare
from harness.driver import CPU_KERNELS
from harness.gguf_files import random_blocks

pytestmark = pytest.mark.parametrize("type_name", QUANTIZED_TYPES)
OUTPUTS, INPUTS, ALL = 83, 768, slice(None)


def matrix_and_values(type_name, blocks):
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name])
    return unpack_blocks(BLOCK_TYPES[type_name], torch.from_numpy(blocks)), torch.from_numpy(values)


def product(kernels, share, x):
    out = torch.empty(len(x), len(share))
    batch = prepare(kernels, [Row([0] * len(x), 0, [], None)])
    kernels.linear(x, kernels.pack_weight([share], None, 0), out)(batch)
    return out


@pytest.mark.parametrize("name", CPU_KERNELS)
@pytest.mark.parametrize("columns", [ALL, slice(96, 608), slice(181, 700)])
def test_any_cut_has_the_librarys_weights_and_multiplies_alike_in_any_batch(type_name, name, columns):
    matrix, values = matrix_and_values(type_name, random_blocks(type_name, OUTPUTS, INPUTS))
    share = matrix.shard(slice(2, None), columns)
    assert torch.equal(share.dequantize(), values[2:, columns])

    x = torch.randn(11, share.inputs, generator=torch.Generator().manual_seed(0))
    kernels = CpuKernels(name.removeprefix("cpu-"), torch.bfloat16, threads=2)
    together, expected = (product(each, share, x) for each in (kernels, ReferenceKernels(x.device, x.dtype)))
    torch.testing.assert_close(together, expected, atol=1e-5 * expected.abs().max(), rtol=0)
    for rows in (1, 2, 3, 4):
        assert torch.equal(together[-rows:], product(kernels, share, x[-rows:]))


@pytest.mark.parametrize("name", CPU_KERNELS)
@pytest.mark.parametrize("end", [torch.zeros_like, lambda codes: codes.max().expand_as(codes)])
def test_the_largest_products_do_not_overflow(type_name, name, end):
    matrix, _ = matrix_and_values(type_name, random_blocks(type_name, 16, 256))
    matrix.codes.copy_(end(matrix.codes))
    share, x = matrix.shard(ALL, ALL), torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    found = product(CpuKernels(name.removeprefix("cpu-"), torch.float32, threads=1), share, x)
    torch.testing.assert_close(found, x @ share.dequantize().T, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize("name", CPU_KERNELS)
def test_a_table_takes_the_planned_bytes_and_gives_back_its_rows(type_name, name):
    matrix, values = matrix_and_values(type_name, random_blocks(type_name, 96, INPUTS))
    kernels, block_type = CpuKernels(name.removeprefix("cpu-"), torch.float32, 1), BLOCK_TYPES[type_name]
    table, out = kernels.pack_weight([matrix.shard(ALL, ALL)], None, 0), torch.empty_like(values)
    assert table.nbytes == values.numel() // block_type.weights * block_type.packed_bytes
    lookup = kernels.embed(table, out, first=0, scale=1, module_id=None)
    lookup(prepare(kernels, [Row(list(range(96)), 0, [], None)]))
    assert torch.equal(out, values)
