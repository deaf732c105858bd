from dataclasses import replace

import pytest

from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.models.config import read_config
from graft_server.spec.cache_groups import cache_groups
from graft_server.worker.step import NewRequest, Step, StepRow
from harness.checkpoints import write_adapter
from harness.driver import ALL_KERNELS, Driver, random_tokens


@pytest.mark.parametrize("kernels", ALL_KERNELS)
def test_no_kernel_reads_a_block_that_has_left_the_window(tiny, tmp_path, kernels):
    """The router gives such blocks to other requests, which may fill them with anything."""
    driver, prompt = Driver(tiny("mistral"), kernels), random_tokens(120)
    run, window = driver.shard.runner.run, driver.shard.cache_groups[0].window
    broken = driver.install(write_adapter(tmp_path, tiny("mistral"), spread=1e34))

    def outputs(spoil):
        run(Step([StepRow(1, 0, prompt[:84], range(8))], [NewRequest(1, prompt_length=len(prompt))]))
        freed = range((84 + 1 - window) // BLOCK_SIZE)
        if spoil:
            row = StepRow(2, 0, prompt[: len(freed) * BLOCK_SIZE], freed, samples=True)
            assert run(Step([row], [NewRequest(2, broken)]))[0].failure
        rows = [StepRow(1, 84, prompt[84:85], samples=True), StepRow(1, 85, prompt[85:], samples=True)]
        return [run(Step([row]))[0].outputs for row in rows]

    assert (window, outputs(spoil=False)) == (21, outputs(spoil=True))


@pytest.mark.parametrize(
    ("layers", "period", "sizes"),
    [
        (26, 6, [4, 4, 4, 4, 3, 3, 4]),
        (48, 6, [8] * 6),
        (62, 6, [11, 11, 10, 10, 10, 10]),
        (26, 2, [13, 13]),
        (9, 1, [9]),
    ],
)
def test_gemmas_layers_make_groups_of_about_one_size(tiny, layers, period, sizes):
    windows = tuple(None if layer % period == period - 1 else 512 for layer in range(layers))
    groups = cache_groups(
        replace(read_config(tiny("llama")).spec, num_layers=layers, sliding_windows=windows)
    )
    assert [len(group.layers) for group in groups] == sizes
    assert {layer: group.window for group in groups for layer in group.layers} == dict(enumerate(windows))
