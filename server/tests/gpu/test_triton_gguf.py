"""The integer kinds on the Triton back end, which serves their weights without rounding the activations."""

import pytest
import torch

from harness.batches import Row, prepare
from harness.gpu import DEVICE, triton_kernels

gguf = pytest.importorskip("gguf")


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
def test_a_table_multiplies_and_is_looked_up_as_its_values_are(type_name):
    from graft_server.weights.quantization.gguf import BLOCK_TYPES, unpack_blocks
    from harness.gguf_files import random_blocks

    blocks, kernels = random_blocks(type_name, 20, 256), triton_kernels(torch.float32)
    # In Q4_K this leaves groups that have a minimum and no scale.
    blocks[3, :2] = 0
    values = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name])).to(DEVICE)
    share = unpack_blocks(BLOCK_TYPES[type_name], torch.from_numpy(blocks)).shard(slice(None), slice(None))
    table, batch = kernels.pack_weight([share], None, 0), prepare(kernels, [Row([3, 19, 0], 0, [], None)])
    rows, logits = values.new_empty(3, 256), values.new_empty(3, 20)
    kernels.embed(table, rows, first=0, scale=1, module_id=None)(batch)
    kernels.linear(rows, table, logits)(batch)
    torch.testing.assert_close(rows, values[[3, 19, 0]])
    torch.testing.assert_close(logits, rows @ values.T, atol=1e-3, rtol=1e-4)
