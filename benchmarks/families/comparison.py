"""Steps a shard as the router would, and compares its logprobs with those of transformers and PEFT."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.models.config import read_config
from graft_server.sampling.position import TokenOutput
from graft_server.worker.plan import Plan
from graft_server.worker.shard import Shard
from graft_server.worker.step import LAST_SAMPLED, NewRequest, Step, StepRow

TOLERANCE = 1e-3
# Neither prompt is a whole number of chunks, so that one decodes while the other is still prefilled.
PROMPT_LENGTHS, CHUNK, NEW_TOKENS = (45, 27), 19, 4
ADAPTER = 1
KV_BLOCKS, MAX_TOKENS = 16, 128


def start_shard(model: Path, model_impl: str) -> Shard:
    # One shard has all heads, however many they are.
    heads = (0, read_config(model, model_impl=model_impl).spec.num_heads if model_impl == "native" else 1)
    limits = (KV_BLOCKS, MAX_TOKENS, MAX_TOKENS)
    plan = Plan(str(model), "", "float32", "auto", heads, *limits, state_slots=2, model_impl=model_impl)
    shard = Shard(plan, model, torch.device("cpu"))
    shard.warm_up()
    return shard


def prompts(vocab_size: int) -> list[list[int]]:
    draw = torch.Generator().manual_seed(0)
    return [
        torch.randint(3, min(vocab_size, 256), (each,), generator=draw).tolist() for each in PROMPT_LENGTHS
    ]


def generate(shard: Shard, adapters: Sequence[int]) -> list[list[TokenOutput]]:
    """Two requests in the same steps. Each gives its prompt's scores, and then its new tokens."""
    groups = len(shard.cache_groups)
    free = iter(torch.randperm(KV_BLOCKS * groups).view(-1, groups).tolist())
    requests = list(enumerate(zip(prompts(shard.spec.vocab_size), adapters, strict=True)))
    added = [
        NewRequest(i, adapter, prompt_length=len(prompt), state_slot=i) for i, (prompt, adapter) in requests
    ]
    outputs: list[list[TokenOutput]] = [[] for _ in requests]
    for scheduled in itertools.zip_longest(*(_rows(i, prompt, free) for i, (prompt, _) in requests)):
        rows = [row for row in scheduled if row]
        for row, result in zip(rows, shard.runner.run(Step(rows, added)), strict=True):
            outputs[row.request] += result.outputs
        added = []
    return outputs


def install(shard: Shard, adapter: Path) -> int:
    shard.prepare_adapter(ADAPTER, adapter)
    shard.runner.run(Step(installed_adapters=[ADAPTER]))
    return ADAPTER


@torch.no_grad()
def difference(reference: Any, prompt: list[int], outputs: list[TokenOutput]) -> float:
    """The largest of any logprob's, where a new token must also be the reference's likeliest."""
    tokens = [*prompt, *(each.token for each in outputs[len(prompt) - 1 :])]
    logits = reference(input_ids=torch.tensor([tokens[:-1]]), use_cache=False).logits
    expected, given = logits[0].log_softmax(-1), torch.tensor([each.logprob for each in outputs])
    scored = expected[range(len(expected)), tokens[1:]] - given
    likeliest = (expected.amax(-1) - given)[len(prompt) - 1 :]
    return float(torch.cat([scored, likeliest]).abs().nan_to_num(nan=torch.inf).max())


def _rows(request: int, prompt: list[int], free: Iterator[list[int]]) -> Iterator[StepRow]:
    chunks = [prompt[start : start + CHUNK] for start in range(0, len(prompt), CHUNK)]
    start = 0
    for tokens in chunks + [[LAST_SAMPLED]] * (NEW_TOKENS - 1):
        end = start + len(tokens)
        blocks = [block for at in range(start, end) if at % BLOCK_SIZE == 0 for block in next(free)]
        yield StepRow(request, start, tokens, blocks, end >= len(prompt), prompt[start + 1 : end + 1])
        start = end
