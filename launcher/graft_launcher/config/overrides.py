"""LoRAX's ways to change a model at start. Shards see only the result: a folder of links."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from graft_common.errors import LaunchError
from graft_common.files import read_json
from graft_common.weight_files import SAFETENSORS, dense_folder, is_weight_file
from graft_launcher.config.flags.model import ModelFlags


@dataclass(frozen=True)
class RopeScaling:
    # "linear" or "dynamic".
    kind: str
    factor: float

    def applied_to(self, config: dict[str, Any]) -> dict[str, Any]:
        if isinstance(config.get("text_config"), dict):
            return config | {"text_config": self.applied_to(config["text_config"])}
        scaled = {
            key: value for key, value in config.items() if key not in ("rope_parameters", "rope_scaling")
        }
        old = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if "full_attention" in old:  # Layers with a window never see far enough to need scaling.
            scaled["rope_parameters"] = old | {"full_attention": self._replacing(old["full_attention"])}
        else:
            scaled["rope_scaling"] = self._replacing(old)
        # Dynamic scaling starts at this length, so it must stay.
        if "max_position_embeddings" in config and self.kind == "linear":
            scaled["max_position_embeddings"] = int(config["max_position_embeddings"] * self.factor)
        return scaled

    def _replacing(self, old: dict[str, Any]) -> dict[str, Any]:
        kept = {key: old[key] for key in ("rope_theta", "partial_rotary_factor") if key in old}
        return kept | {"rope_type": self.kind, "factor": self.factor}


@dataclass(frozen=True)
class ModelOverrides:
    weights_folder: Path | None
    rope_scaling: RopeScaling | None
    embedding_dim: int | None = None

    @classmethod
    def read(cls, flags: ModelFlags, environment: Mapping[str, str]) -> Self:
        return cls(flags.weights_cache_override, _read_rope_scaling(environment), flags.embedding_dim)

    def apply(self, model_folder: Path, new_folder: Path) -> Path:
        """Return a folder that holds the changed model: `new_folder`, if there is anything to change."""
        if not (self.weights_folder or self.rope_scaling or self.embedding_dim):
            return model_folder
        files = list(model_folder.iterdir())
        if self.weights_folder:
            files = [file for file in files if not is_weight_file(file.name)]
            files += [file for file in self.weights_folder.iterdir() if is_weight_file(file.name)]
        new_folder.mkdir()
        if self.embedding_dim:
            _write_modules(model_folder, new_folder, self.embedding_dim)
            files = [file for file in files if not (new_folder / file.name).exists()]
        for file in files:
            if self.rope_scaling and file.name == "config.json":
                (new_folder / file.name).write_text(
                    json.dumps(self.rope_scaling.applied_to(_read_config(file)))
                )
            else:
                (new_folder / file.name).symlink_to(file.absolute())
        return new_folder


def _write_modules(model_folder: Path, new_folder: Path, embedding_dim: int) -> None:
    """States LoRAX's embedder in sentence-transformers' terms, in place of the model's own modules."""
    dense = dense_folder(embedding_dim)
    weights = model_folder / dense / SAFETENSORS
    if not weights.is_file():
        raise LaunchError(
            f"--embedding-dim {embedding_dim} needs {dense}/{SAFETENSORS}, which the model lacks. "
            "Use the number in the name of one of its 2_Dense folders, or leave the flag out."
        )
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": dense}
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()
        ],
        "1_Pooling/config.json": {"pooling_mode": "mean"},
        f"{dense}/config.json": {"out_features": embedding_dim, "activation_function": "torch.nn.Identity"},
    }
    for name, content in files.items():
        (new_folder / name).parent.mkdir(exist_ok=True)
        (new_folder / name).write_text(json.dumps(content))
    (new_folder / dense / SAFETENSORS).symlink_to(weights.absolute())


def _read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(read_json(file, LaunchError))
    except (ValueError, TypeError) as error:
        raise LaunchError(f"{file} is not a JSON object: {error}") from None


def _read_rope_scaling(environment: Mapping[str, str]) -> RopeScaling | None:
    kind, factor_text = environment.get("ROPE_SCALING", "").lower(), environment.get("ROPE_FACTOR", "")
    if not kind and not factor_text:
        return None
    try:
        factor = float(factor_text)
    except ValueError:
        factor = math.nan
    if kind not in ("linear", "dynamic") or not 1 <= factor < math.inf:
        raise LaunchError(
            f"ROPE_SCALING={kind!r} with ROPE_FACTOR={factor_text!r} is not served: "
            "set the first to linear or dynamic and the second to a number from 1 up, or unset both."
        )
    return RopeScaling(kind, factor)
