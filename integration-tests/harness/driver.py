"""Steps a shard in this process, as the router would."""

import itertools
from dataclasses import dataclass, field, replace

import torch

from graft_server.distributed.parallel_state import Rendezvous
from graft_server.kernels.cpu.variants import runnable_variants
from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.models.config import read_config
from graft_server.sampling.params import SamplingParams
from graft_server.worker.plan import Plan
from graft_server.worker.shard import Shard
from graft_server.worker.step import LAST_SAMPLED, NO_ADAPTER, NewRequest, Step, StepRow
from harness.expected import assert_greedy_agrees

CPU_KERNELS = [f"cpu-{variant}" for variant in runnable_variants(torch.cpu.get_capabilities())]
ALL_KERNELS = [*CPU_KERNELS, "reference"]


def random_tokens(count, seed=0):
    return torch.randint(3, 259, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@dataclass
class Generation:
    prompt: list
    adapter: int = NO_ADAPTER
    sampling: SamplingParams = field(default_factory=SamplingParams)
    adapter_start: int = 0
    # The prompt's from its second token on, then the generated ones.
    outputs: list = field(default_factory=list)
    images: list = field(default_factory=list)
    # Not for Llama 3.2 Vision, whose image token has no logit.
    scores_prompt: bool = True

    def assert_agrees(self, reference, **options):
        scored = (len(self.prompt) - 1) * self.scores_prompt
        logprobs = [output.logprob for output in self.outputs]
        generated = [output.token for output in self.outputs[scored:]]
        assert_greedy_agrees(
            reference,
            self.prompt,
            logprobs[:scored] if self.scores_prompt else None,
            generated,
            logprobs[scored:],
            **options,
        )


@dataclass
class Embedding:
    prompt: list
    adapter: int = NO_ADAPTER
    task: str = "embed"
    # One for each row that had a result.
    vectors: list = field(default_factory=list)


class Driver:
    def __init__(
        self,
        model,
        kernels="auto",
        dtype="float32",
        blocks=256,
        shards=1,
        rank=0,
        rendezvous="",
        device="cpu",
        weight_cache=None,
        tokenizer_folder=None,
        **options,
    ):
        heads = read_config(model, trust_remote_code=options.get("trust_remote_code", False)).spec.num_heads
        bounds = tuple(heads * each // shards for each in range(shards + 1))
        limits = {"max_step_tokens": 2048, "max_total_tokens": 2048, "state_slots": 32}
        plan = Plan(str(model), "", dtype, kernels, bounds, blocks, **limits | options)
        self.shard = Shard(
            plan,
            model,
            torch.device(device),
            rank,
            Rendezvous(rendezvous),
            tokenizer_folder,
            ranks_on_node=2 if rendezvous else 1,
            weight_cache=weight_cache,
        )
        self.shard.capture_graphs()
        # For tensors this small, torch's threads only get in each other's way.
        torch.set_num_threads(1)
        self._handles = itertools.count(1)

    def install(self, adapter):
        handle = next(self._handles)
        self.shard.prepare_adapter(handle, adapter)
        self.shard.runner.run(Step(installed_adapters=[handle]))
        return handle

    def generate(self, requests, new_tokens=6, chunk=1000):
        """Runs generations and embeddings in the same steps, with blocks in no particular order."""
        groups = len(self.shard.cache_groups)
        free = iter(torch.randperm(self.shard.plan.kv_blocks * groups).view(-1, groups).tolist())
        added, schedules = [], []
        for i, each in enumerate(requests):
            if isinstance(each, Embedding):
                added.append(
                    NewRequest(i, each.adapter, prompt_length=len(each.prompt), task=each.task, state_slot=i)
                )
                rows = _rows(i, each.prompt, 1, chunk, free)
                schedules.append(replace(row, samples=False, prompt_logprob_targets=()) for row in rows)
            else:
                added.append(
                    NewRequest(
                        i, each.adapter, each.sampling, len(each.prompt), (), each.adapter_start, state_slot=i
                    )
                )
                added[-1].images = each.images
                uncut = each.images if each.images and self.shard.spec.vision.bidirectional_layers else ()
                schedules.append(_rows(i, each.prompt, new_tokens, chunk, free, uncut, each.scores_prompt))
        for rows in itertools.zip_longest(*schedules):
            rows = [row for row in rows if row]
            for row, result in zip(rows, self.shard.runner.run(Step(rows, added)), strict=True):
                if result.outputs:
                    requests[row.request].outputs += result.outputs
                if result.values is not None:
                    requests[row.request].vectors.append(result.values)
            added = []
        return requests

    def encode(self, inputs, task=None, **fields):
        added = [
            NewRequest(index, adapter, prompt_length=len(tokens), task=task or self.shard.spec.task, **fields)
            for index, (tokens, adapter) in enumerate(inputs)
        ]
        rows = [StepRow(index, 0, tokens) for index, (tokens, _) in enumerate(inputs)]
        return [torch.tensor(result.values) for result in self.shard.runner.run(Step(rows, added))]


def _rows(request, prompt, new_tokens, chunk, free, uncut=(), scores=True):
    cuts = [at for at in range(0, len(prompt), chunk) if not any(it.start < at < it.end for it in uncut)]
    pieces = [prompt[start:end] for start, end in itertools.pairwise([*cuts, len(prompt)])]
    start = 0
    for tokens in pieces + [[LAST_SAMPLED]] * (new_tokens - 1):
        end = start + len(tokens)
        starts = [position for position in range(start, end) if position % BLOCK_SIZE == 0]
        blocks = [block for _ in starts for block in next(free)]
        yield StepRow(
            request, start, tokens, blocks, end >= len(prompt), prompt[start + 1 : end + 1] * scores
        )
        start = end
