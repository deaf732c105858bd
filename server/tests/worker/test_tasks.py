"""Requests with different tasks in the same steps."""

import pytest
import torch

from graft_server.pooling.accumulator import PoolingAccumulator
from graft_server.pooling.config import POOLING_SWITCHES
from graft_server.pooling.pooler import Heads, Pooler
from graft_server.sampling.params import Watermark
from graft_server.worker.model_runner import ModelRunner
from graft_server.worker.step import NewRequest, Step, StepRow
from graft_server.worker.tasks import TaskDefaults
from harness.checkpoints import write_adapter
from harness.driver import ALL_KERNELS, CPU_KERNELS, Driver, Embedding, Generation, random_tokens
from harness.expected import reference_model


def decoder_that_embeds(model, kernels="auto"):
    driver = Driver(model, kernels)
    shard = driver.shard
    heads = Heads(True, {"embed": Pooler(("mean",), shard.spec.hidden_size)})
    shard.runner = ModelRunner(shard.model, shard.kernels, Watermark(), TaskDefaults(heads))
    return driver


@torch.no_grad()
def mean_hidden_state(reference, tokens):
    return reference(torch.tensor([tokens]), output_hidden_states=True).hidden_states[-1][0].mean(0)


# Granite scales its logits, and Gemma 3 has two cache groups.
@pytest.mark.parametrize("family", ["granite", "gemma3_text"])
def test_a_decoder_generates_and_embeds_in_the_same_steps(tiny, tmp_path, family):
    model, adapter = tiny(family), write_adapter(tmp_path, tiny(family))
    base, adapted = reference_model(model), reference_model(model, adapter)
    for kernels in ALL_KERNELS:
        driver = decoder_that_embeds(model, kernels)
        handle = driver.install(adapter)
        requests = [
            Embedding(random_tokens(75), handle),
            Generation(random_tokens(9), handle),
            Embedding(random_tokens(21, seed=1)),
            Generation(random_tokens(50)),
        ]
        driver.generate(requests, chunk=20)
        for embedding, generation, reference in ((*requests[:2], adapted), (*requests[2:], base)):
            generation.assert_agrees(reference)
            (vector,) = embedding.vectors
            expected = mean_hidden_state(reference, embedding.prompt)
            torch.testing.assert_close(torch.tensor(vector), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernels", CPU_KERNELS)
def test_each_task_gives_the_same_bits_in_any_chunks_and_beside_the_other(tiny, kernels):
    driver, prompt = decoder_that_embeds(tiny("llama"), kernels), random_tokens(150)
    alone = [driver.generate([kind(prompt)])[0] for kind in (Generation, Embedding)]
    for chunk in (1, 7, 32, 100):
        assert driver.generate([Generation(prompt), Embedding(prompt)], chunk=chunk) == alone


@pytest.mark.parametrize("skipped", [0, 11, 99])
def test_every_pooling_mode_adds_up_over_chunks(skipped):
    pooler = Pooler(tuple(POOLING_SWITCHES), 36, include_instruction=False)
    states = torch.randn(45, 6, generator=torch.Generator().manual_seed(0))

    def pooled(chunk, tile_tokens):
        accumulator, buffer = (
            PoolingAccumulator(pooler, len(states), tile_tokens, skipped),
            torch.empty_like(states),
        )
        for each in states.split(chunk):
            accumulator.add(buffer[: len(each)].copy_(each))
        return accumulator.output()

    torch.testing.assert_close(pooled(45, 8), pooled(45, 45))
    assert all(torch.equal(pooled(chunk, 8), pooled(45, 8)) for chunk in (1, 5, 8, 20))


def test_a_broken_embedding_fails_alone_and_still_has_its_output(tiny, tmp_path):
    driver = decoder_that_embeds(tiny("llama"))
    broken = driver.install(write_adapter(tmp_path, tiny("llama"), spread=1e34))
    added = [NewRequest(0, broken, prompt_length=2, task="embed"), NewRequest(1, prompt_length=2)]
    rows = [StepRow(0, 0, [5, 6], [0]), StepRow(1, 0, [5, 6], [1], samples=True)]
    embedded, generated = driver.shard.runner.run(Step(rows, added))
    assert "not finite" in embedded.failure and len(embedded.values) == driver.shard.spec.hidden_size
    assert generated.failure is None


@pytest.mark.parametrize(
    ("family", "task"), [("llama", "embed"), ("llama", "token_classify"), ("bert", "generate")]
)
def test_a_task_that_the_model_lacks_is_an_error(tiny, family, task):
    with pytest.raises(ValueError, match=f"does not serve the task {task}"):
        Driver(tiny(family)).shard.runner.run(Step(added_requests=[NewRequest(0, task=task)]))
