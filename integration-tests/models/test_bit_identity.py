"""On the CPU back end, a request's tokens and log-probabilities depend on nothing but the request."""

from functools import partial

import pytest

from harness.checkpoints import every_projection, write_adapter, write_model
from harness.replies import in_one_batch, metric
from harness.server import serve

TEXT = "Rain had washed out the lower road, so the post went round by the quarry and came in late. " * 3


@pytest.mark.parametrize(
    ("family", "dtype", "shards"),
    [("mistral", "bfloat16", 1), ("mixtral", "float32", 1), ("mixtral", "bfloat16", 3)],
)
def test_batch_chunks_cache_and_preemption_change_nothing(tmp_path, family, dtype, shards):
    # Under a shorter window, requests free their blocks too soon to be preempted.
    model = write_model(tmp_path / "model", family, sliding_window=100 if family == "mistral" else None)
    adapters = [
        None,
        str(write_adapter(tmp_path / "all", model, **every_projection(family))),
        str(write_adapter(tmp_path / "query", model, r=9, target_modules=["q_proj"])),
    ]
    # The prompts share their start, across adapters too, and each request outgrows its first blocks.
    requests = [
        (TEXT[:length], {"adapter_id": adapter, "max_new_tokens": 40} | controls)
        for adapter in adapters
        for length, controls in [
            (33, {"decoder_input_details": True}),
            (47, {"do_sample": True, "seed": 5, "top_p": 0.9, "repetition_penalty": 1.3}),
            (200, {"return_k_alternatives": 2}),
        ]
    ]

    def ask(server, request):
        prompt, parameters = request
        return server.generate(
            prompt, adapter_source="local", ignore_eos_token=True, details=True, **parameters
        )

    flags = ("--dtype", dtype, "--num-shard", shards, "--max-total-tokens", 256, "--open-admin")
    with serve(model, *flags, "--prefix-caching", "false") as server:
        alone = [ask(server, request) for request in requests]

    with serve(model, *flags, "--max-step-tokens", 23, "--max-batch-total-tokens", 272) as server:
        assert [ask(server, request) for request in requests[1:3] * 2] == alone[1:3] * 2
        assert metric(server, "graft_prefix_cache_hit_tokens") >= 192
        assert in_one_batch(server, partial(ask, server), requests) == alone
        assert metric(server, "graft_preemptions") > 0
