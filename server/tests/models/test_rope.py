"""RoPE that depends on the length: as one pass over the prompt in transformers, then cached decoding."""

import pytest

from graft_common.errors import RefusalError
from graft_launcher.config.overrides import ModelOverrides, RopeScaling
from graft_server.models.config import read_config
from harness.checkpoints import LENGTH_DEPENDENT, write_model
from harness.driver import ALL_KERNELS, Driver, Generation, random_tokens
from harness.expected import decoded_with_cache


@pytest.mark.parametrize("kind", LENGTH_DEPENDENT)
def test_prompts_before_across_and_past_the_trained_length(tmp_path, kind):
    model = write_model(tmp_path, **LENGTH_DEPENDENT[kind])
    for kernels in ALL_KERNELS:
        driver = Driver(model, kernels)
        batch = [Generation(random_tokens(length)) for length in (9, 37, 40, 41, 90)]
        for generation in driver.generate(batch, new_tokens=7, chunk=16):
            generation.assert_agrees(decoded_with_cache(model, len(generation.prompt)))
    assert (driver.shard.rope_fixed_until, driver.shard.rope_has_two_regimes) == (40, kind == "longrope")


@pytest.mark.parametrize("family", ["llama", "phi", "gemma3"])
@pytest.mark.parametrize(("kind", "fixed_until"), [("linear", 0), ("dynamic", 4096)])
def test_loraxs_override_scales_the_context(tiny, tmp_path, family, kind, fixed_until):
    before = read_config(tiny(family))
    after = read_config(ModelOverrides(None, RopeScaling(kind, 2.0)).apply(tiny(family), tmp_path / "scaled"))
    assert after.spec.max_positions == 2 * before.spec.max_positions
    assert after.ropes[-1].fixed_until == fixed_until
    assert after.ropes[-1].inv_freq[0] == (0.5 if kind == "linear" else 1)
    assert len(after.ropes[-1].inv_freq) == len(before.ropes[-1].inv_freq)


def test_the_override_is_refused_for_a_model_without_rope(tiny, tmp_path):
    with pytest.raises(RefusalError, match="no RoPE to scale"):
        read_config(
            ModelOverrides(None, RopeScaling("dynamic", 2.0)).apply(tiny("gpt2"), tmp_path / "scaled")
        )
