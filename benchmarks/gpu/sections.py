"""The benchmark's tables, in Markdown. A row that fails says why, and the others still run."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu.card import Card, seconds
from benchmarks.gpu.host import host_times
from benchmarks.gpu.kernels import Job, KernelJobs
from benchmarks.gpu.models import TINY, model_config
from benchmarks.gpu.steps import StepCost, Steps
from benchmarks.gpu.tuner import TILE_USES, Tuner
from graft_common.errors import first_line
from graft_server.kernels.quantized import QuantType
from graft_server.kernels.selection.selector import read_traits
from graft_server.kernels.selection.triton_setup import TritonSetup
from graft_server.models.config import ModelConfig

PROMPT_TOKENS = 4096
# All of Mistral-7B with the caches of 128 requests takes about 45 GB.
LARGE_MEMORY = 60e9


@dataclass
class Sections:
    card: Card
    setup: TritonSetup
    tiny: bool
    context: int
    # The rows that failed or gave a wrong result.
    failures: list[str] = field(default_factory=list)

    def tune(self, path: Path, budget: float) -> None:
        print("| Tile or threshold | Default | Chosen | Measured |\n|-|-|-|-|")
        name, deadline = read_traits(self.card.device).name, time.monotonic() + 0.75 * budget
        tuner = Tuner(
            self.card, self.setup, self._model("mixtral").spec, name, 2 if self.tiny else PROMPT_TOKENS
        )
        # Without tensor cores, tiles are not taken from a tuning.
        uses = TILE_USES[1:2] if self.tiny else TILE_USES * self.setup.tiles.tensor_cores
        for done, use in enumerate(uses):
            if (left := deadline - time.monotonic()) > 0:
                self._row(
                    use.name, partial(tuner.tune_tile, use, time.monotonic() + left / (len(uses) - done))
                )
                tuner.tuning.write(path)
        for threshold, tune in tuner.thresholds():
            self._row(threshold, tune)
            tuner.tuning.write(path)

    def kernels(self) -> None:
        print("| Kernel | Rows x tokens | Error | Graft, µs | torch, µs | torch / Graft | Graft's share |")
        print("|-|-|-|-|-|-|-|")
        spec = self._model("mixtral").spec
        for rows, length in (
            [(2, 1)] if self.tiny else [(1, 1), (32, 1), (128, 1), (1, 512), (1, PROMPT_TOKENS)]
        ):
            context = length if length > 1 else self.context
            for name, make in KernelJobs(self.card, self.setup, spec, rows, length, context):
                self._row(f"{name} | {rows} x {length}", partial(self._compare, make, length))

    def steps(self) -> None:
        print("| Model | Step | ms | Share | Target |\n|-|-|-|-|-|")
        device = self.card.device
        is_large = (
            device.type == "cuda" and torch.cuda.get_device_properties(device).total_memory > LARGE_MEMORY
        )
        mistral = self._model("mistral", layers=32 if is_large else 8)
        models: list[tuple[str, ModelConfig, QuantType | None]] = [
            ("Mistral-7B", mistral, None),
            ("Mixtral", self._model("mixtral", layers=4 if is_large else 2), None),
            ("Mistral-7B in int4", mistral, "int4"),
            ("Mistral-7B in fp8", mistral, "fp8"),
        ]
        for name, config, kind in models[::3] if self.tiny else models:
            title = f"{name}, {config.spec.num_layers} layers"
            self._row(title, partial(self._model_steps, title, config, kind))
            # The next model needs this one's memory.
            gc.collect()

    def host(self) -> None:
        print("| Decode step of 128 rows | Python, µs |\n|-|-|")
        for name, elapsed in host_times(self.card, self.setup, steps=3 if self.tiny else 200):
            print(f"| {name} | {elapsed * 1e6:.0f} |")

    def _model(self, family: str, layers: int = 1) -> ModelConfig:
        return model_config(family, **TINY if self.tiny else {"num_hidden_layers": layers})

    def _compare(self, make: Callable[[], Job], length: int) -> str:
        job = make()
        if not job.is_right(error := job.error(), self.card.dtype):
            raise ArithmeticError(f"its result differs from torch's by {error:.1e}")
        ours, torchs = (
            seconds(each, self.card.device, as_graph=length == 1) for each in (job.ours, job.torchs)
        )
        share = self.card.share(ours, job.moved_bytes, job.flop)
        return f"{error:.0e} | {ours * 1e6:.0f} | {torchs * 1e6:.0f} | {torchs / ours:.2f} | {share}"

    def _model_steps(self, title: str, config: ModelConfig, kind: QuantType | None) -> None:
        batches, tokens, count = ([2], 8, 3) if self.tiny else ([1, 32, 128], PROMPT_TOKENS, 32)
        steps = Steps(
            self.card, self.setup.kernels(), config, max(batches), self.context, count, tokens, kind
        )
        has_targets = not kind and not config.spec.num_experts

        def show(name: str, cost: StepCost, share: float = 0, target: float = 0, of: str = "") -> None:
            verdict = f"{'met' if share >= target else '**missed**'}: {share:.0%} of {of}, for {target:.0%}"
            cells = (
                title,
                name,
                f"{cost.seconds * 1e3:.2f}",
                self.card.share(*cost),
                verdict * (has_targets and target > 0),
            )
            print(f"| {' | '.join(cells)} |")

        for rows in batches:
            plain, adapters = steps.decode(rows, 0), min(rows, 32)
            share = plain.moved_bytes / plain.seconds / self.card.bytes_per_second
            show(f"decoding {rows} rows", plain, share, 0.7 * (rows <= 32), "bandwidth")
            if not kind:
                mixed = steps.decode(rows, adapters)
                kept = plain.seconds * mixed.moved_bytes / plain.moved_bytes / mixed.seconds
                show(
                    f"decoding {rows} rows, {adapters} adapters",
                    mixed,
                    kept,
                    0.9 * (rows == 32),
                    "what their bytes allow",
                )
        prompt = steps.prompt(with_adapter=False)
        show(
            f"a prompt of {tokens} tokens",
            prompt,
            prompt.flop / prompt.seconds / self.card.flop_per_second,
            0.55,
            "arithmetic",
        )
        if not kind:
            show(f"a prompt of {tokens} tokens, with an adapter", steps.prompt(with_adapter=True))

    def _row(self, name: str, cells: Callable[[], str | None]) -> None:
        try:
            text = cells()
        except Exception as error:
            self.failures.append(name)
            text = f"**failed**: {type(error).__name__}: {first_line(error)}"
        if text:
            print(f"| {name} | {text} |")
