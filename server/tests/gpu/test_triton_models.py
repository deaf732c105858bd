"""Whole models on the Triton back end, graphs included, against transformers with PEFT."""

import weakref

import pytest
import torch

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.selection import selector
from graft_server.sampling.params import SamplingParams
from graft_server.worker.step import LAST_SAMPLED, NewRequest, Step, StepRow
from harness.adapter_kinds import PROJECTIONS, VOCABULARY
from harness.batches import Row, prepare
from harness.checkpoints import DECODERS, every_projection, write_adapter, write_model
from harness.driver import Driver, Generation, random_tokens
from harness.expected import reference_model
from harness.gpu import DEVICE, DTYPES, MOE_KERNELS, ON_GPU

# Without a GPU, test_triton_server.py adds Mistral and Mixtral.
FAMILIES = list(DECODERS) if ON_GPU else ["gemma2", "cohere"]
GRAPHS = {"graph_rows": 4, "graph_rank": 16}


@pytest.fixture(autouse=True)
def one_self_test_is_enough(monkeypatch):
    """The interpreter takes seconds for it, and test_triton_selection.py runs it."""
    if not ON_GPU:
        monkeypatch.setattr(selector, "self_test", lambda *_: None)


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
def test_recent_layers_agree_with_peft(tmp_path, family, changes):
    model = write_model(tmp_path / "model", family, **{"num_hidden_layers": 2} | changes)
    targets = ["in_proj", "in_proj_qkv", "kv_b_proj", "o_proj"]
    adapter, driver = write_adapter(tmp_path / "adapter", model, target_modules=targets), triton_driver(model)
    batch = [Generation(random_tokens(18), driver.install(adapter)), Generation(random_tokens(2))]
    adapted, plain = driver.generate(batch, new_tokens=1, chunk=17)
    adapted.assert_agrees(reference_model(model, adapter))
    plain.assert_agrees(reference_model(model))


def test_adapters_of_every_form(tiny, tmp_path):
    kinds = [PROJECTIONS["DoRA"], VOCABULARY["saved norms"], VOCABULARY["grown with table DoRA"]]
    if ON_GPU:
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


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("moe_kernel", MOE_KERNELS if ON_GPU else MOE_KERNELS[-1:])
def test_sixteen_bit_experts_stay_near_float32(tiny, tmp_path, dtype, moe_kernel):
    model = tiny("mixtral")
    driver = triton_driver(model, str(dtype).removeprefix("torch."), moe_kernel=moe_kernel)
    adapter = write_adapter(tmp_path, model, **every_projection("mixtral"))
    (generation,) = driver.generate([Generation(random_tokens(6), driver.install(adapter))], new_tokens=2)
    generation.assert_agrees(
        reference_model(model, adapter), tolerance=0.05 if dtype == torch.float16 else 0.5
    )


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
    repetition_penalty=4, frequency_penalty=0.5, logit_bias={7: 1.0},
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


@pytest.mark.parametrize("moe_kernel", MOE_KERNELS)
def test_a_step_reads_nothing_from_the_device_but_its_samples(tiny, tmp_path, monkeypatch, moe_kernel):
    """Tensors on the `meta` device have no values, so any read of one fails."""
    from triton.runtime.jit import KernelInterface

    from graft_server.kernels.triton import backend

    events = []
    monkeypatch.setattr(selector, "self_test", lambda *_: None)
    monkeypatch.setattr(selector, "read_traits", lambda _: selector.DeviceTraits((9, 0), 2**18))
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: events.append("launch"))
    monkeypatch.setattr(
        backend, "download", lambda samples: lambda: events.append("read") or [[1, 0, 0, 0]] * len(samples)
    )
    driver = triton_driver(tiny("mixtral"), "float16", torch.device("meta"), moe_kernel=moe_kernel)
    adapter = driver.install(write_adapter(tmp_path, tiny("mixtral"), **every_projection("mixtral")))
    for index, step in enumerate(steps_of_two_requests(adapter)):
        events.clear()
        driver.shard.runner.start(step)
        # The one read is of the step before, once this step's layers are launched.
        assert events.count("read") == min(index, 1)
        assert "read" not in events[:20]


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_step_never_waits_for_the_whole_gpu(tiny, tmp_path):
    driver = triton_driver(tiny("mixtral"), "bfloat16")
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
