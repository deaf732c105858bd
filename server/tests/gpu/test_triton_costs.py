"""What a step costs in reads, uploads, launches and memory. Tensors on the `meta` device have no values."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import AdapterTensors, LoraWeights
from graft_server.kernels.selection import selector
from graft_server.kernels.selection.candidates import DeviceTraits
from graft_server.kernels.triton import block_tables
from graft_server.kernels.triton.graphs import CudaGraphRunner
from graft_server.sampling.params import SamplingParams
from graft_server.worker.step import LAST_SAMPLED, NewRequest, Step, StepRow
from harness.checkpoints import every_projection, write_adapter
from harness.driver import Driver
from harness.gpu import MOE_KERNELS, skip_self_tests

META = torch.device("meta")
H100 = DeviceTraits((9, 0), 227 * 1024, 132)
EVERYTHING = SamplingParams(
    do_sample=True, temperature=1.5, top_k=50, top_p=0.9, min_p=1e-4, repetition_penalty=4, min_tokens=9,
    frequency_penalty=0.5, logit_bias={7: 1.0}, end_tokens=[2], raw_logprobs=True, top_logprobs=3,
)  # fmt: skip


class Costs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events, self.uploaded_bytes, self.largest_bytes = [], 0, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and result.is_meta and not function.is_view:
            sources = [each for each in arguments if isinstance(each, torch.Tensor) and each.is_cpu]
            self.uploaded_bytes += sum(each.nbytes for each in sources)
            if "empty" in function.__name__:
                self.largest_bytes = max(self.largest_bytes, result.nbytes)
            else:
                self.events.append("upload" if sources else "launch")
        return result


@pytest.fixture
def costs(monkeypatch):
    costs, tolist = Costs(), torch.Tensor.tolist

    def read(tensor):
        """This is how results are downloaded. Any other read of a value fails."""
        if not tensor.is_meta:
            return tolist(tensor)
        costs.events.append("read")
        return tolist(torch.ones_like(tensor, device="cpu"))

    skip_self_tests(monkeypatch)
    monkeypatch.setattr(selector, "read_traits", lambda _: H100)
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda *_: lambda *_, **__: costs.events.append("launch")
    )
    monkeypatch.setattr(torch.Tensor, "tolist", read)
    return costs


def decode_step(costs, model, rows, params, adapter=None, context=1024, **options):
    """Counts the second of two decode steps, in which each row takes a new block."""
    driver = Driver(model, "triton", "bfloat16", device=META, graph_rows=128, graph_rank=16, **options)
    runner, handle = driver.shard.runner, driver.install(adapter) if adapter else 0
    added = [NewRequest(row, handle * (row % 2), params, context, [5] * (context - 1)) for row in range(rows)]
    runner.start(
        Step([StepRow(row, context - 1, [5], range(context // 16), True) for row in range(rows)], added)
    )
    costs.events.clear()
    costs.uploaded_bytes = 0
    with costs:
        runner.start(Step([StepRow(row, context, [LAST_SAMPLED], [row], True) for row in range(rows)]))
    return Counter(costs.events)


@pytest.mark.parametrize("moe_kernel", MOE_KERNELS)
def test_a_step_reads_only_the_step_before_and_only_after_its_layers(costs, tiny, tmp_path, moe_kernel):
    adapter = write_adapter(tmp_path, tiny("mixtral"), **every_projection("mixtral"))
    counts = decode_step(costs, tiny("mixtral"), 2, SamplingParams(), adapter, moe_kernel=moe_kernel)
    assert counts["read"] == 1
    assert costs.events.index("read") > 20


@pytest.mark.parametrize(("params", "uploads"), [(SamplingParams(), 1), (SamplingParams(True, top_p=0.9), 2)])
def test_a_decode_step_uploads_its_tables_and_at_most_its_random_numbers(
    costs, tiny, tmp_path, monkeypatch, params, uploads
):
    monkeypatch.setattr(CudaGraphRunner, "_replay", lambda *_: costs.events.append("graph"))
    adapter, sizes = write_adapter(tmp_path, tiny("llama")), []
    for context in (32, 1024):
        counts = decode_step(costs, tiny("llama"), 128, params, adapter, context)
        assert (counts["upload"], counts["graph"], counts["read"]) == (uploads, 1, 1)
        sizes.append(costs.uploaded_bytes)
    assert sizes[0] == sizes[1] < 32 * 1024


def test_penalties_and_logprobs_take_no_more_launches_for_more_rows(costs, tiny):
    few = decode_step(costs, tiny("llama"), 3, EVERYTHING)
    # The last step's tokens, raw logits and their sum, and top logits and their tokens.
    assert few["read"] == 5
    assert "read" not in costs.events[-30:]
    assert decode_step(costs, tiny("llama"), 128, EVERYTHING) == few


def test_a_replaced_projection_in_a_full_step_fits_in_the_memory_plans_margin(costs):
    kernels, width = selector.choose_kernels("triton", META, torch.bfloat16, 1).kernels, 4096
    square = torch.zeros(1, 1, dtype=torch.bfloat16).expand(width, width)
    tensors = AdapterTensors({1: [LoraWeights(square, square, 1)]})
    batch = ForwardBatch()
    batch.add_row([0], 0, adapter=kernels.upload_adapter(kernels.pack_adapter(tensors)))
    batch.add_row([0] * (width - 1), 0)
    x, out = (torch.empty(width, each * width, dtype=torch.bfloat16, device=META) for each in (1, 3))
    linear = kernels.linear(x, kernels.pack_weight([square.to(META)] * 3, None, 1), out)
    with costs:
        linear(kernels.prepare_batch(batch))
    assert 2**20 < costs.largest_bytes <= 64 * 2**20


def test_block_tables_on_the_device_follow_sequences_that_come_grow_and_go(monkeypatch):
    monkeypatch.setattr(block_tables, "MIN_ENTRIES", 0)
    device_tables, live, memories = block_tables.DeviceBlockTables(torch.device("cpu")), [], []
    generator = torch.Generator().manual_seed(0)
    for step in range(200):
        live = [*live[-3:], [[], []]] if step % 7 == 0 else live
        for tables in live:
            for table, blocks in zip(
                tables, torch.randint(999, (2, step % 5 + 1), generator=generator), strict=True
            ):
                table += blocks.tolist()
        # One sequence may sit a step out, and another have two rows.
        rows = [*live[step % 2 :], live[-1]]
        update = device_tables.update(rows, [len(tables[0]) for tables in rows], groups=2)
        update.memory[update.indices] = torch.from_numpy(update.blocks)
        memories.append(update.memory)
        for tables, first in zip(rows, update.firsts, strict=True):
            assert update.memory[first : first + 2 * len(tables[0])].view(-1, 2).T.tolist() == tables
    assert 2 < len(set(map(id, memories))) < 40
