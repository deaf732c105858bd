"""From an encoder's token states to one embedding, as a sentence-transformers model states it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from graft_server.errors import RefusalError
from graft_server.weights.json_files import read_json


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1).to(states)[:, None]
    return (states * weights).sum(0) / weights.sum()


# Each mode with the switch that older configs set for it, in the order in which those are joined.
MODES: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda states: states[0]),
    "max": ("max_tokens", lambda states: states.amax(0)),
    "mean": ("mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states: states.sum(0) / len(states) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda states: states[-1]),
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("cls",)
    normalized: bool = False

    def __call__(self, states: Tensor) -> Tensor:
        vector = torch.cat([MODES[mode][1](states) for mode in self.modes])
        return torch.nn.functional.normalize(vector, dim=0) if self.normalized else vector


def read_pooling(folder: Path) -> Pooling:
    if not (folder / "modules.json").exists():
        return Pooling()
    paths = {
        module["type"].rpartition(".")[2]: module["path"] for module in read_json(folder / "modules.json")
    }
    for kind in paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise RefusalError(
            f"The sentence-transformers module {kind} is not served; Pooling and Normalize are."
        )
    settings = (
        read_json(folder / paths["Pooling"] / "config.json")
        if "Pooling" in paths
        else {"pooling_mode": "cls"}
    )
    switched = [mode for mode, (switch, _) in MODES.items() if settings.get(f"pooling_mode_{switch}")]
    stated = settings.get("pooling_mode") or switched
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if not modes or not MODES.keys() >= set(modes):
        raise RefusalError(f"The pooling {list(modes)} is not served. These modes are: {', '.join(MODES)}.")
    return Pooling(modes, "Normalize" in paths)
