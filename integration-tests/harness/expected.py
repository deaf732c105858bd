"""What transformers and PEFT compute, in float32."""

from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import DynamicCache

from harness.checkpoints import load_model

TOLERANCE = 1e-3


def reference_model(model, adapter=None, vocab_size=None):
    base = load_model(model, vocab_size)
    return PeftModel.from_pretrained(base, adapter).eval() if adapter else base


def decoded_with_cache(model, prompt_length):
    """A reference that reads the prompt at once, and then each token alone. For one use."""
    reference, cache = load_model(model), DynamicCache()

    def run(tokens):
        pieces = [tokens[:, :prompt_length], *tokens[:, prompt_length:].split(1, dim=1)]
        logits = [reference(piece, cache=cache, use_cache=True).logits for piece in pieces]
        return SimpleNamespace(logits=torch.cat(logits, dim=1))

    return run


@torch.no_grad()
def distributions(reference, tokens):
    """The log-probabilities of what follows each token."""
    return reference(torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_greedy_agrees(
    reference, prompt, prompt_logprobs, generated, generated_logprobs, tolerance=TOLERANCE
):
    """Each log-probability is the reference's, and each generated token is its likeliest."""
    tokens = [*prompt, *generated]
    expected = distributions(reference, tokens[:-1])
    first = len(prompt) - 1 if prompt_logprobs is None else 0
    scored = expected[range(first, len(tokens) - 1), tokens[first + 1 :]].tolist()
    assert [*(prompt_logprobs or ()), *generated_logprobs] == pytest.approx(scored, abs=tolerance)
    assert generated_logprobs == pytest.approx(expected[len(prompt) - 1 :].amax(-1).tolist(), abs=tolerance)


def assert_details_agree(reference, details, tolerance=TOLERANCE):
    """The same for a greedy reply that was asked for `decoder_input_details`."""
    prompt, generated = details["prefill"], details["tokens"]
    assert_greedy_agrees(
        reference,
        [token["id"] for token in prompt],
        [token["logprob"] for token in prompt[1:]],
        [token["id"] for token in generated],
        [token["logprob"] for token in generated],
        tolerance,
    )
