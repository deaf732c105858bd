"""Whole models on the Triton back end, graphs included, against transformers with PEFT."""

import weakref
from contextlib import nullcontext
from itertools import product

import pytest
import torch
from triton.runtime.jit import KernelInterface

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.triton.kernel_names import KERNEL_NAMES
from graft_server.sampling.params import SamplingParams
from graft_server.worker.step import LAST_SAMPLED, NewRequest, Step, StepRow
from harness.adapter_kinds import PROJECTIONS, VOCABULARY
from harness.batches import Row, prepare
from harness.checkpoints import DECODERS, every_projection, write_adapter, write_model
from harness.driver import Driver, Generation, random_tokens
from harness.expected import distributions, reference_model
from harness.gpu import ALL_CASES, DEVICE, DTYPES, MOE_KERNELS, ON_GPU, skip_self_tests

# In a short run, test_triton_server.py adds Mistral and Mixtral.
FAMILIES = list(DECODERS) if ALL_CASES else ["gemma2"]
SIXTEEN_BIT_CASES = (
    [*product(DTYPES[1:], MOE_KERNELS)]
    if ALL_CASES
    else [(torch.float16, MOE_KERNELS[-1]), (torch.bfloat16, "grouped")]
)
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.5}
GRAPHS = {"graph_rows": 4, "graph_rank": 16}


@pytest.fixture(autouse=True)
def one_self_test_is_enough(monkeypatch):
    skip_self_tests(monkeypatch)


def triton_driver(model, dtype="float32", device=DEVICE, **options):
    return Driver(model, "triton", dtype, device=device, **GRAPHS | options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_agrees_with_peft(tiny, tmp_path, family):
    model, driver = tiny(family), triton_driver(tiny(family))
    adapter = write_adapter(tmp_path, model, r=5, **every_projection(family))
    # Three rows, so that the graph has padding.
    batch = [
        Generation(random_tokens(n), each) for n, each in ((45, driver.install(adapter)), (1, 0), (17, 0))
    ]
    adapted, *plain = driver.generate(batch, new_tokens=3, chunk=30)
    adapted.assert_agrees(reference_model(model, adapter))
    for generation in plain:
        generation.assert_agrees(reference_model(model))


# Between them, these use every kernel and option that recent families add.
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}),
        ("nemotron_h", {"layers_block_type": ["linear_attention", "moe"], "use_cache": False}),
        ("deepseek_v3", {"num_hidden_layers": 1}),
        ("gpt_oss", {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_local_experts": 3}),
        (
            "gemma4_text",
            {
                "num_hidden_layers": 3,
                "layer_types": ["sliding_attention", *["full_attention"] * 2],
                "num_kv_shared_layers": 1,
            },
        ),
        ("ministral3", {"num_hidden_layers": 1}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, *DTYPES[-1:] * ALL_CASES], ids=str)
def test_recent_layers_agree_with_peft(tmp_path, family, changes, dtype):
    model = write_model(tmp_path / "model", family, **{"num_hidden_layers": 2} | changes)
    targets = ["in_proj", "in_proj_qkv", "kv_b_proj", "o_proj"]
    adapter = write_adapter(tmp_path / "adapter", model, target_modules=targets)
    driver = triton_driver(model, str(dtype).removeprefix("torch."))
    batch = [Generation(random_tokens(18), driver.install(adapter)), Generation(random_tokens(2))]
    adapted, plain = driver.generate(batch, new_tokens=1, chunk=17)
    adapted.assert_agrees(reference_model(model, adapter), tolerance=TOLERANCES[dtype])
    plain.assert_agrees(reference_model(model), tolerance=TOLERANCES[dtype])


def test_adapters_of_every_form(tiny, tmp_path):
    kinds = [PROJECTIONS["DoRA"], VOCABULARY["saved norms"], VOCABULARY["grown with table DoRA"]]
    if ALL_CASES:
        kinds = [
            kind for name, kind in (PROJECTIONS | VOCABULARY).items() if name not in ("activated", "shrunk")
        ]
    model, driver = tiny("llama"), triton_driver(tiny("llama"), graph_rows=32)
    adapters = [write_adapter(tmp_path / str(index), model, **kind) for index, kind in enumerate(kinds)]
    batch = driver.generate(
        [Generation(random_tokens(9), driver.install(each)) for each in adapters], new_tokens=2
    )
    for generation, adapter, kind in zip(batch, adapters, kinds, strict=True):
        generation.assert_agrees(reference_model(model, adapter, kind.get("vocab_size")))


@pytest.mark.parametrize(("dtype", "moe_kernel"), SIXTEEN_BIT_CASES, ids=str)
def test_sixteen_bit_experts_stay_near_float32(tiny, tmp_path, dtype, moe_kernel):
    model = tiny("mixtral")
    driver = triton_driver(model, str(dtype).removeprefix("torch."), moe_kernel=moe_kernel)
    adapter = write_adapter(tmp_path, model, **every_projection("mixtral"))
    (generation,) = driver.generate([Generation(random_tokens(6), driver.install(adapter))], new_tokens=2)
    generation.assert_agrees(reference_model(model, adapter), tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text", "deepseek_v3", "gemma4_text", "gpt2"])
def test_every_op_has_a_fallback(tiny, tmp_path, monkeypatch, family):
    """In the narrowest type, so that each also meets the buffers of that type."""
    monkeypatch.setenv("GRAFT_DISABLED_KERNELS", ",".join(KERNEL_NAMES))
    monkeypatch.setattr(KernelInterface, "__getitem__", None)
    kind = VOCABULARY["grown with table DoRA"] if family == "gemma2" else every_projection(family)
    model, adapter = tiny(family), write_adapter(tmp_path, tiny(family), **kind)
    for dtype, tolerance in ((torch.float32, 1e-3), (DTYPES[-1], 0.5)):
        driver = triton_driver(model, str(dtype).removeprefix("torch."))
        batch = [Generation(random_tokens(19), driver.install(adapter)), Generation(random_tokens(2))]
        adapted, plain = driver.generate(batch, new_tokens=2)
        adapted.assert_agrees(reference_model(model, adapter, kind.get("vocab_size")), tolerance=tolerance)
        plain.assert_agrees(reference_model(model), tolerance=tolerance)


def test_an_encoder(tiny):
    inputs = [(random_tokens(19), 0), (random_tokens(1), 0)]
    drivers = triton_driver(tiny("bert")), Driver(tiny("bert"), "reference")
    torch.testing.assert_close(*(driver.encode(inputs) for driver in drivers), atol=1e-4, rtol=0)


def test_a_graph_serves_new_adapters_and_any_context(tiny, tmp_path, monkeypatch):
    """Once the graphs are captured, nothing but their tables can tell them of a step."""
    model, context = tiny("mistral"), 32767
    driver = triton_driver(model, blocks=2048, max_total_tokens=context + 1)
    plain = Driver(model, "reference", device=DEVICE, blocks=2048, max_total_tokens=context + 1)
    monkeypatch.setattr(driver.shard.model._body, "_op", None)
    for seed in (1, 2):
        adapter, outputs = write_adapter(tmp_path / str(seed), model, seed=seed, r=7 * seed), []
        for each in (driver, plain):
            torch.manual_seed(0)
            for cache in each.shard._caches:
                cache.keys.normal_(), cache.values.normal_()
            added = NewRequest(0, each.install(adapter), cached_tokens=[5] * context)
            (result,) = each.shard.runner.run(Step([StepRow(0, context, [9], range(2048), True)], [added]))
            outputs += result.outputs
        assert outputs[0].token == outputs[1].token
        assert outputs[0].logprob == pytest.approx(outputs[1].logprob, abs=1e-3)


def test_a_graph_serves_prefill_chunks_and_draft_tokens(tiny, tmp_path, monkeypatch):
    model, adapter = tiny("mistral"), write_adapter(tmp_path, tiny("mistral"))
    driver, prompt = triton_driver(model, graph_rows=24), random_tokens(23)
    monkeypatch.setattr(driver.shard.model._body, "_op", None)
    runner, handle = driver.shard.runner, driver.install(adapter)
    runner.run(Step([StepRow(0, 0, prompt[:2], [3])], [NewRequest(0, prompt_length=3)]))
    rows = [
        StepRow(0, 2, prompt[2:5], samples=True, num_draft_tokens=2),
        StepRow(1, 0, prompt[:19], [1, 0], True),
    ]
    drafted, chunk = runner.run(Step(rows, [NewRequest(1, handle, prompt_length=19)]))
    for result, own, positions in ((drafted, None, slice(2, 5)), (chunk, adapter, slice(18, 19))):
        expected = distributions(reference_model(model, own), prompt)[positions].max(1)
        assert [each.token for each in result.outputs] == expected.indices.tolist()
        assert [each.logprob for each in result.outputs] == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_ranks_agree_on_a_graph_although_their_shares_of_an_adapter_differ(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(ParallelState, "connect", lambda *_: None)
    adapter = write_adapter(tmp_path, tiny("llama"), **PROJECTIONS["saved projections"])
    shards = [triton_driver(tiny("llama"), shards=3, rank=rank, graph_rows=0).shard for rank in range(3)]
    shares = [shard.prepare_adapter(1, adapter).packed for shard in shards]
    ranks = [share.rank for share in shares]
    assert min(ranks) < max(ranks)
    for shard, share in zip(shards, shares, strict=True):
        sizes, kernels = [], shard.kernels
        graphs = kernels.capture_graph(
            lambda batch, sizes=sizes: sizes.append(batch.num_tokens), 4, min(ranks)
        )
        graphs(prepare(kernels, [Row([0], 0, [0], share)] * 3))
        assert sizes[-1] == 3


def test_an_adapter_gives_up_its_memory_before_the_next_takes_it(tiny, tmp_path):
    driver = triton_driver(tiny("llama"))
    runner, handle = driver.shard.runner, driver.install(write_adapter(tmp_path, tiny("llama")))
    on_device = weakref.ref(runner._installed[handle].packed)
    runner.start(Step([StepRow(0, 0, [5], [0], True)], [NewRequest(0, handle)]))
    runner.start(Step(dropped_requests=[0], offloaded_adapters=[handle]))
    assert on_device() is None


PARAMS = SamplingParams(
    do_sample=True, seed=3, temperature=1.5, top_k=50, top_p=0.9, min_p=1e-4, typical_p=0.9,
    repetition_penalty=4, frequency_penalty=0.5, logit_bias={7: 1.0}, raw_logprobs=True, top_logprobs=2,
)  # fmt: skip


def steps_of_two_requests(adapter):
    added = [NewRequest(0, adapter, PARAMS, 3), NewRequest(1, prompt_length=2)]
    yield Step([StepRow(0, 0, [5, 6, 7], [0], True), StepRow(1, 0, [8, 9], [1], True)], added)
    for done in range(2):
        # In another order than they were sampled in.
        second = StepRow(1, 2 + done, [LAST_SAMPLED], samples=True, token_bitmask=b"\xfe" * 20)
        yield Step([second, StepRow(0, 3 + done, [LAST_SAMPLED], samples=True)])


def test_steps_that_overlap_give_the_same_tokens(tiny, tmp_path):
    adapter, tokens = write_adapter(tmp_path, tiny("llama")), []
    for driver in (triton_driver(tiny("llama")), Driver(tiny("llama"), "reference")):
        started = list(map(driver.shard.runner.start, steps_of_two_requests(driver.install(adapter))))
        tokens.append([row.outputs[0].token for step in started for row in step.results()])
    assert tokens[0] == tokens[1]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_step_never_waits_for_the_whole_gpu(tiny, tmp_path):
    driver = triton_driver(tiny("mixtral"), "float16")
    adapter = driver.install(write_adapter(tmp_path, tiny("mixtral"), **every_projection("mixtral")))
    try:
        # The first round compiles.
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            started = list(map(driver.shard.runner.start, steps_of_two_requests(adapter)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(row.outputs) for row in started[-1].results()] == [1, 1]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", ["mistral", "mixtral"])
def test_two_gpus_over_nccl(tiny, on_two_shards, tmp_path, family):
    adapters = [None, write_adapter(tmp_path, tiny(family), **every_projection(family))]
    requests = [(random_tokens(45), adapter) for adapter in adapters]
    generations = on_two_shards(tiny(family), requests, kernels="triton", on_gpus=True, **GRAPHS)
    for generation, adapter in zip(generations, adapters, strict=True):
        generation.assert_agrees(reference_model(tiny(family), adapter))


def test_an_adapter_that_finds_no_room_on_the_gpu_is_read_from_host_memory(
    tiny, tmp_path, monkeypatch, caplog
):
    driver, adapter = triton_driver(tiny("llama")), write_adapter(tmp_path, tiny("llama"))
    to, waits = torch.Tensor.to, []

    def no_room(tensor, *arguments, **options):
        if tensor.dtype == torch.uint8 and options.get("non_blocking"):
            raise torch.OutOfMemoryError
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", no_room)
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    if not ON_GPU:
        monkeypatch.setattr(driver.shard.kernels, "_side_stream", object())
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    handle = driver.install(adapter)
    (generation,) = driver.generate([Generation(random_tokens(3), handle)], new_tokens=1)
    generation.assert_agrees(reference_model(tiny("llama"), adapter))
    assert "read from host memory" in caplog.text
    assert not waits
    driver.shard.runner.run(Step(dropped_requests=[0], evicted_adapters=[handle]))
    assert waits == [DEVICE]
