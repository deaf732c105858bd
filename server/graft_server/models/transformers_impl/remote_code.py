"""Imports the code in a model's folder. Most of it was written for transformers 4, and needs parts of it."""

import ast
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, Cache, DynamicCache, PreTrainedConfig, PreTrainedModel, cache_utils
from transformers import dynamic_module_utils as dynamic_modules
from transformers import utils as transformers_utils
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from graft_common.errors import RefusalError, first_line
from graft_server.layers.rope import default_inv_freq

# Every config of transformers 4 had these.
CONFIG_DEFAULTS = {
    "tie_word_embeddings": True,
    "use_cache": True,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
}
# Qwen's own switches. Graft's linear layers take and give float32, whatever their weights are in.
FLOAT32_SWITCHES = {"fp32": True, "bf16": False, "fp16": False, "use_flash_attn": False}


def load_remote_code(folder: Path, stated: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class and its config."""
    references = stated["auto_map"]
    restore_transformers_4()
    try:
        model_class = _import_class(folder, references["AutoModelForCausalLM"])
        config_class = (
            _import_class(folder, references["AutoConfig"])
            if "AutoConfig" in references
            else CONFIG_MAPPING[stated["model_type"]]
        )
        config = config_class.from_dict(dict(stated))
    except RefusalError:
        raise
    except Exception as error:  # It is someone else's code.
        raise RefusalError(
            f"The code in {folder} cannot be loaded ({type(error).__name__}: {first_line(error)}). Install "
            "what it imports, or serve a version of the model that transformers knows."
        ) from error
    for name, value in CONFIG_DEFAULTS.items():
        if not hasattr(config, name):
            setattr(config, name, value)
    for name, value in FLOAT32_SWITCHES.items():
        if hasattr(config, name):
            setattr(config, name, value)
    for each in vars(sys.modules[model_class.__module__]).values():
        # transformers 5 takes only a mapping here. `tie_word_embeddings` says all that the list did.
        if isinstance(each, type) and isinstance(vars(each).get("_tied_weights_keys"), list):
            setattr(each, "_tied_weights_keys", None)  # noqa: B010
    return model_class, config


def _import_class(folder: Path, reference: str) -> Any:
    # A tuned model points to its base's repository, from which a shard fetches nothing.
    repository, _, name = reference.rpartition("--")
    if not (file := folder / f"{name.partition('.')[0]}.py").exists():
        raise RefusalError(
            f"auto_map in config.json names {reference}, and {folder} has no {file.name}. "
            f"Copy the Python files of {repository or 'the base model'} there."
        )
    with patch.object(dynamic_modules, "get_imports", _unconditional_imports):
        return dynamic_modules.get_class_from_dynamic_module(name, folder, local_files_only=True)


def _unconditional_imports(file: str | Path) -> list[str]:
    """transformers also demands what a method imports, such as Qwen's library for streaming a chat."""
    modules = []
    for node in ast.parse(Path(file).read_bytes()).body:
        if isinstance(node, ast.Import):
            modules += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return [module.partition(".")[0] for module in modules]


def restore_transformers_4() -> None:
    """Only adds what is missing, so transformers' own models are not affected."""
    removed: list[tuple[Any, str, Any]] = [
        (PreTrainedModel, "get_head_mask", lambda self, mask, layers, *_, **__: [None] * layers),
        (PreTrainedConfig, "use_return_dict", True),
        (Cache, "get_usable_length", lambda self, new, layer_idx=0: self.get_seq_length(layer_idx)),
        (Cache, "seen_tokens", property(lambda self: self.get_seq_length())),
        # The cache that such code returns comes straight back to it, so it need not become a tuple.
        (DynamicCache, "to_legacy_cache", lambda self: self),
        (DynamicCache, "from_legacy_cache", staticmethod(lambda past=None: past or DynamicCache())),
        (cache_utils, "SlidingWindowCache", type("SlidingWindowCache", (cache_utils.StaticCache,), {})),
        (transformers_utils, "is_flash_attn_greater_or_equal_2_10", lambda: False),
        (transformers_utils, "is_torch_fx_available", lambda: False),
        (transformers_utils.import_utils, "is_torch_fx_available", lambda: False),
    ]
    for owner, name, value in removed:
        if not hasattr(owner, name):
            setattr(owner, name, value)
    ROPE_INIT_FUNCTIONS.setdefault("default", _default_rope)


def _default_rope(config: Any, device: torch.device | None = None, **_: Any) -> tuple[Tensor, float]:
    stated = vars(config) | (getattr(config, "rope_parameters", None) or {})
    head_size = stated.get("head_dim") or config.hidden_size // config.num_attention_heads
    width = int(head_size * stated.get("partial_rotary_factor", 1))
    return default_inv_freq(stated["rope_theta"], width).to(device), 1.0
