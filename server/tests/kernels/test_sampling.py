"""Each parameter against transformers' own logits processor."""

import math

import pytest
import torch
import transformers as hf

from graft_server.kernels.selection.selector import choose_kernels
from graft_server.sampling.params import SamplingParams, Watermark
from graft_server.sampling.position import SamplingPosition
from graft_server.sampling.sampler import Sampler
from harness.driver import ALL_KERNELS
from harness.gpu import DEVICE, ON_GPU, TRITON, triton_kernels

VOCABULARY = 1203
TOKENS = [5, 9, 5, 700, 5, 9, 31]
PROMPT_LENGTH = 4
LOGITS = 3 * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=[*ALL_KERNELS, *TRITON], scope="module")
def sampler(request):
    device = DEVICE if request.param == "triton" else torch.device("cpu")
    if request.param == "triton":
        kernels = triton_kernels(torch.float32)
    else:
        kernels = choose_kernels(request.param, device, torch.float32, 2).kernels
    on_device = Sampler(kernels, Watermark())

    def sample(logits, positions):
        return on_device(logits.to(device), positions)

    sample.device, sample.is_slow = device, request.param == "triton" and not ON_GPU
    return sample


def distribution(sampler, logits=LOGITS, token_bitmask=None, **params):
    """The log-probabilities after the processors, taken between neighbours with other settings."""
    neighbour = SamplingPosition(
        SamplingParams(do_sample=True, temperature=0.3, min_p=0.5, repetition_penalty=3), [1, 2], 1
    )
    position = SamplingPosition(
        SamplingParams(top_logprobs=VOCABULARY, **params),
        TOKENS,
        PROMPT_LENGTH,
        token_bitmask=token_bitmask,
    )
    output = sampler(logits.repeat(3, 1), [neighbour, position, neighbour])[1]
    assert (output.token, output.logprob) in output.top_logprobs
    result = torch.full_like(logits, -math.inf)
    tokens, logprobs = zip(*output.top_logprobs, strict=True)
    result[list(tokens)] = torch.tensor(logprobs)
    return result


def processed(*processors):
    return hf.LogitsProcessorList(processors)(torch.tensor([TOKENS]), LOGITS[None].clone())[0].log_softmax(0)


@pytest.mark.parametrize(
    ("params", "processors"),
    [
        ({}, []),
        ({"temperature": 0.6}, [hf.TemperatureLogitsWarper(0.6)]),
        *[({"top_k": k}, [hf.TopKLogitsWarper(k)]) for k in (1, 40, 2**32 - 1)],
        *[({"top_p": p}, [hf.TopPLogitsWarper(p)]) for p in (1e-6, 0.5, 0.9, 0.999)],
        ({"min_p": 0.02}, [hf.MinPLogitsWarper(0.02)]),
        *[({"typical_p": p}, [hf.TypicalLogitsWarper(p)]) for p in (0.2, 0.95)],
        ({"repetition_penalty": 1.7}, [hf.RepetitionPenaltyLogitsProcessor(1.7)]),
        ({"logit_bias": {3: 9.0, 8: -2.0}}, [hf.SequenceBiasLogitsProcessor({(3,): 9.0, (8,): -2.0})]),
        (
            {"watermark": True},
            [hf.WatermarkLogitsProcessor(VOCABULARY, "cpu", greenlist_ratio=0.5, bias=2.0)],
        ),
        (
            {
                "repetition_penalty": 0.5,
                "temperature": 1.8,
                "top_k": 300,
                "top_p": 0.9,
                "min_p": 0.03,
                "typical_p": 0.8,
            },
            [
                hf.RepetitionPenaltyLogitsProcessor(0.5),
                hf.TemperatureLogitsWarper(1.8),
                hf.TopKLogitsWarper(300),
                hf.TopPLogitsWarper(0.9),
                hf.MinPLogitsWarper(0.03),
                hf.TypicalLogitsWarper(0.8),
            ],
        ),
    ],
)
def test_params_match_transformers(sampler, params, processors):
    if "watermark" in params and sampler.device.type == "cuda":
        pytest.skip("As in transformers, a GPU draws another green list than a CPU")
    torch.testing.assert_close(distribution(sampler, do_sample=True, **params), processed(*processors))


@pytest.mark.parametrize(
    ("openai", "frequencies"),
    [(True, {5: 1, 9: 1, 31: 1}), (False, {5: 3 / 7, 9: 2 / 7, 700: 1 / 7, 31: 1 / 7})],
)
def test_frequency_and_presence_follow_each_apis_formula(sampler, openai, frequencies):
    expected = LOGITS.clone()
    for token, frequency in frequencies.items():
        expected[token] -= 1.5 * frequency - 0.25
    result = distribution(sampler, frequency_penalty=1.5, presence_penalty=-0.25, openai_penalties=openai)
    torch.testing.assert_close(result, expected.log_softmax(0))


def test_a_mask_allows_its_bits_only(sampler):
    result = distribution(sampler, token_bitmask=bytes([0b101, 0b10]))
    assert result.isfinite().nonzero().flatten().tolist() == [0, 2, 9]


def test_raw_logprobs_are_the_models_own(sampler):
    result = distribution(sampler, do_sample=True, temperature=0.2, top_k=3, raw_logprobs=True)
    torch.testing.assert_close(result, LOGITS.log_softmax(0))


@pytest.mark.parametrize(
    "params", [{"temperature": 1e-44}, {"repetition_penalty": 1e-44}, {"temperature": 3e38}]
)
def test_extreme_params_still_give_a_distribution(sampler, params):
    assert float(distribution(sampler, LOGITS.abs(), do_sample=True, **params).exp().sum()) == pytest.approx(
        1, abs=1e-4
    )


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_samples_follow_the_distribution(sampler, varied):
    if sampler.is_slow:
        pytest.skip("Too many rows for Triton's interpreter, whose samples are compared with the reference's")
    count = 3000
    positions = [
        SamplingPosition(
            SamplingParams(do_sample=True, top_k=12, seed=i * (varied == "seed")),
            [1] * (1 + i * (varied == "position")),
            1,
        )
        for i in range(count)
    ]
    tokens = torch.tensor([output.token for output in sampler(LOGITS.repeat(count, 1), positions)])
    expected = count * processed(hf.TopKLogitsWarper(12)).exp()
    counts, possible = tokens.bincount(minlength=VOCABULARY), expected > 0
    assert counts[~possible].sum() == 0
    # Chi-squared with 11 degrees of freedom passes 31.3 once in a thousand.
    assert ((counts - expected) ** 2 / expected)[possible].sum() < 31.3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_broken_row_fails_alone(sampler, poison):
    logits = LOGITS.repeat(2, 1)
    logits[0, 77] = poison
    position = SamplingPosition(
        SamplingParams(do_sample=True, top_k=5, top_p=0.9, typical_p=0.9, top_logprobs=2), TOKENS, 1
    )
    broken, sound = sampler(logits, [position, position])
    assert math.isnan(broken.logprob)
    assert sound == sampler(LOGITS[None].clone(), [position])[0]
