"""Looks for faster tiles and thresholds than the defaults, at Mixtral's shapes, for as long as it may."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.gpu.card import Card, seconds
from benchmarks.gpu.kernels import Job, KernelJobs
from graft_server.kernels.selection.triton_setup import TritonSetup
from graft_server.kernels.triton.tiles import Tiles
from graft_server.kernels.triton.tuning import Tile, Tuning
from graft_server.spec.model import ModelSpec

# A smaller gain may be noise.
MIN_GAIN = 0.03
NEVER = 2**30
LIMITS = ("max_triton_rows", "max_fused_rows", "min_grouped_mm_rows")


@dataclass(frozen=True)
class TileUse:
    """Where a tile serves."""

    name: str
    default: Callable[[Tiles], Tile]
    # Beside the warps and the stages, what its kernel lets vary.
    sides: tuple[str, ...]
    rows: int
    length: int
    jobs: Callable[[KernelJobs], list[Job]]


def _int4(jobs: KernelJobs) -> list[Job]:
    return [jobs.linear(name, "int4") for name in ("qkv", "gate and up", "down")]


def _dense(jobs: KernelJobs) -> list[Job]:
    return [jobs.linear(name) for name in ("qkv", "gate and up", "down")]


def _lora(jobs: KernelJobs) -> list[Job]:
    return [jobs.lora(name) for name in ("qkv", "gate and up", "down")]


def _experts(jobs: KernelJobs) -> list[Job]:
    return [jobs.experts()]


def _attention(jobs: KernelJobs) -> list[Job]:
    return [jobs.attention()]


BOTH = ("columns", "depth")
# Those that most steps use come first.
TILE_USES = [
    TileUse(
        "decode_attention/128", lambda tiles: tiles.decode_attention(128, 4), ("columns",), 32, 1, _attention
    ),
    TileUse("shrink/16", lambda tiles: tiles.shrink(16), ("depth",), 32, 1, _lora),
    TileUse("expand/16", lambda tiles: tiles.expand(16), ("columns",), 32, 1, _lora),
    TileUse("quantized_matmul/16", lambda tiles: tiles.matmul(16, True), BOTH, 1, 1, _int4),
    TileUse("matmul/16", lambda tiles: tiles.matmul(16, False), BOTH, 32, 1, _experts),
    TileUse(
        "prefill_attention/128",
        lambda tiles: tiles.prefill_attention(128, 64),
        ("rows", "columns"),
        1,
        2048,
        _attention,
    ),
    TileUse("quantized_matmul/64", lambda tiles: tiles.matmul(64, True), BOTH, 32, 1, _int4),
    TileUse("quantized_matmul/128", lambda tiles: tiles.matmul(128, True), BOTH, 128, 1, _int4),
    TileUse("matmul/64", lambda tiles: tiles.matmul(64, False), BOTH, 128, 1, _experts),
    TileUse("matmul/128", lambda tiles: tiles.matmul(128, False), BOTH, 1, 2048, _experts),
    TileUse("expand/64", lambda tiles: tiles.expand(64), ("columns",), 1, 2048, _lora),
]


class Tuner:
    def __init__(self, card: Card, setup: TritonSetup, spec: ModelSpec, name: str, max_tokens: int) -> None:
        self._card, self._setup, self._spec, self._max_tokens = card, setup, spec, max_tokens
        # Kernels look their tile up at each launch, so a change here reaches jobs that are already made.
        self._tiles: dict[str, Tile] = {}
        self.tuning = Tuning(name, self._tiles)

    def tune_tile(self, use: TileUse, deadline: float) -> str:
        """Changes one thing at a time, and keeps each change that helps."""
        jobs = self._jobs(use.jobs, use.rows, use.length, max_fused_rows=NEVER, min_grouped_mm_rows=NEVER)
        best = default = use.default(self._setup.tiles)
        least = first = self._time(jobs, use.length)
        tried = 0
        for change in _changes(use.sides):
            if time.monotonic() > deadline:
                break
            tried += 1
            self._tiles[use.name] = candidate = change(best)
            try:
                elapsed = self._time(jobs, use.length)
            except Exception:
                # Some tiles do not fit in shared memory, or do not compile.
                continue
            if elapsed < least * (1 - MIN_GAIN):
                best, least = candidate, elapsed
        self._tiles[use.name] = best
        return (
            f"{tuple(default)} | {tuple(best)} | {first * 1e6:.0f} to {least * 1e6:.0f} µs, of {tried} tried"
        )

    def thresholds(self) -> Iterator[tuple[str, Callable[[], str]]]:
        yield "max_triton_rows", partial(self._tune_maximum, "max_triton_rows", _dense, (1, 16, 64))
        yield "max_fused_rows", partial(self._tune_maximum, "max_fused_rows", _int4, (16, 64, 128, 256, 512))
        if "grouped_mm" not in self._setup.disabled:
            yield "min_grouped_mm_rows", self._tune_grouped_mm

    def _tune_maximum(self, field: str, make: Callable[[KernelJobs], list[Job]], sizes: Sequence[int]) -> str:
        found, ratios = 0, []
        for rows in sizes:
            within, beyond = (
                self._time(self._jobs(make, rows, 1, **{field: limit}), 1) for limit in (NEVER, 0)
            )
            ratios.append(f"{within / beyond:.2f} at {rows}")
            if within > beyond * (1 - MIN_GAIN):
                break
            found = rows
        return self._set(field, found, ratios)

    def _tune_grouped_mm(self) -> str:
        found, ratios, spec = NEVER, [], self._spec
        for rows in (1024, 256, 64, 16):
            tokens = rows * spec.num_experts // spec.num_experts_per_tok
            torchs, ours = (
                self._time(self._jobs(_experts, tokens, 1, min_grouped_mm_rows=limit), 1)
                for limit in (0, NEVER)
            )
            ratios.append(f"{torchs / ours:.2f} at {rows}")
            if torchs > ours:
                break
            found = rows
        return self._set("min_grouped_mm_rows", found, ratios)

    def _set(self, field: str, rows: int, ratios: list[str]) -> str:
        default, self.tuning = getattr(self.tuning, field), _with_limits(self.tuning, {field: rows})
        return f"{default} | {rows} | Time within the limit over time beyond it: {', '.join(ratios)}"

    def _jobs(
        self, make: Callable[[KernelJobs], list[Job]], rows: int, length: int, **limits: int
    ) -> list[Job]:
        setup = replace(
            self._setup, tiles=replace(self._setup.tiles, tuning=_with_limits(self.tuning, limits))
        )
        rows, length, context = (min(each, self._max_tokens) for each in (rows, length, max(length, 1024)))
        return make(KernelJobs(self._card, setup, self._spec, rows, length, context))

    def _time(self, jobs: list[Job], length: int) -> float:
        for job in jobs:
            if not job.is_right(error := job.error(), self._card.dtype):
                raise ArithmeticError(f"a result differs from torch's by {error:.1e}")
        return sum(seconds(job.ours, self._card.device, as_graph=length == 1) for job in jobs)


def _with_limits(tuning: Tuning, limits: dict[str, int]) -> Tuning:
    return Tuning(
        tuning.device, tuning.tiles, **{name: limits.get(name, getattr(tuning, name)) for name in LIMITS}
    )


def _changes(sides: Sequence[str]) -> Iterator[Callable[[Tile], Tile]]:
    def scaled(side: str, factor: float, tile: Tile) -> Tile:
        return tile._replace(**{side: max(32, int(getattr(tile, side) * factor))})

    for factor in (2, 0.5):
        for side in sides:
            yield partial(scaled, side, factor)
    yield lambda tile: tile._replace(warps=12 - tile.warps)
    yield lambda tile: tile._replace(stages=tile.stages + 1)
    yield lambda tile: tile._replace(stages=max(1, tile.stages - 1))
