"""Finds the transformers class for a model's folder, and builds it without weights."""

import copy
import json
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
)
from transformers.initialization import no_init_weights
from transformers.utils import import_utils

from graft_common.errors import RefusalError, first_line
from graft_common.files import read_object
from graft_server.models.transformers_impl.remote_code import load_remote_code

# Bloom's first checkpoints name the body alone.
ARCHITECTURE_ENDINGS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "BloomModel")
# A scan's result does not depend on its tile, and its memory grows with the tile's square.
MAX_SCAN_CHUNK = 32
# Building patches torch for the whole process, and a shard answers several calls at once.
_BUILDING = threading.Lock()


@dataclass(frozen=True)
class ModelSource:
    model_class: Any
    config: Any
    is_remote_code: bool = False

    def build(self, attention: str = "eager") -> Any:
        """Its parameters are on the meta device. Its buffers are real, since files do not hold them all."""
        config = self.config
        # A multimodal checkpoint's causal class may take the text's config alone.
        if self.model_class.config_class is config.sub_configs.get("text_config", ...):
            config = config.get_text_config()
        config = copy.deepcopy(config)
        with _BUILDING, no_init_weights(), register_module_parameter_registration_hook(_on_meta_device):
            model = self.model_class._from_config(config, dtype=torch.float32, attn_implementation=attention)
        for module in model.modules():
            if hasattr(module, "A_log") and isinstance(getattr(module, "chunk_size", None), int):
                module.chunk_size = min(module.chunk_size, MAX_SCAN_CHUNK)
        return model.eval().requires_grad_(False)


def _on_meta_device(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


def parse_config(file: Path, stated: dict[str, Any]) -> Any:
    """Of a model type that transformers knows."""
    try:
        # transformers reads only a file, and only one without a byte-order mark.
        with tempfile.TemporaryDirectory() as clean:
            Path(clean, file.name).write_text(json.dumps(stated))
            return AutoConfig.from_pretrained(clean, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise classes of their own.
        raise RefusalError(f"{file} cannot be read: {first_line(error)}") from error


def find_source(folder: Path, trust_remote_code: bool) -> ModelSource:
    """A folder's own code runs only where transformers lacks the model, since it is often older."""
    file = folder / "config.json"
    stated = read_object(file)
    model_type, architectures = stated.get("model_type"), stated.get("architectures") or []
    is_known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    has_code = "AutoModelForCausalLM" in (stated.get("auto_map") or {})
    if has_code and not (is_known and all(hasattr(transformers, each) for each in architectures)):
        if not trust_remote_code:
            raise RefusalError(
                f"The model type {model_type!r} needs the Python code in the model's folder (auto_map). "
                "If you trust that code, pass --trust-remote-code."
            )
        with _BUILDING:
            source = ModelSource(*load_remote_code(folder, stated), is_remote_code=True)
    elif is_known:
        config = parse_config(file, stated)
        # Importing GPT-Neo's code would otherwise fetch FlashAttention from the Hub, and run its code.
        with (
            _BUILDING,
            patch.object(
                import_utils, "is_flash_attn_kernel_fallback_available", create=True, return_value=False
            ),
        ):
            source = ModelSource(_model_class(config), config)
    else:
        raise RefusalError(
            f"The model type {model_type!r} is not served: transformers {transformers.__version__} does not "
            "know it, and config.json names no code for it (auto_map). Try a newer transformers."
        )
    _require_decoder(source)
    return source


def _model_class(config: Any) -> Any:
    for mapping in (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    # The text's part of a multimodal model, saved alone.
    for name in config.architectures or ():
        if name.endswith("ForCausalLM") and hasattr(transformers, name):
            return getattr(transformers, name)
    raise RefusalError(
        f"The model type {config.model_type!r} is not served: transformers has no causal language model of "
        "that type. docs/reference/models.md lists the encoders that are served."
    )


def _require_decoder(source: ModelSource) -> None:
    config = source.config
    for name in config.architectures or ():
        if name != source.model_class.__name__ and not name.endswith(ARCHITECTURE_ENDINGS):
            raise RefusalError(
                f"{name} is not served. transformers' code serves causal language models only."
            )
    text = config.get_text_config()
    settings = {"is_encoder_decoder": True, "is_causal": False}
    if not source.is_remote_code and type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        settings["causal" if hasattr(config, "causal") else "is_decoder"] = False
    for name, refused in settings.items():
        if any(getattr(each, name, None) is refused for each in (config, text)):
            raise RefusalError(
                f"This config has {name}: {json.dumps(refused)}, and transformers' code serves decoders "
                "with causal attention only."
            )
