"""Reads a model's config through transformers, and refuses what cannot be served."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from graft_common.errors import RefusalError, first_line
from graft_common.files import read_json
from graft_server.layers.rope import Rope
from graft_server.models.families import FAMILIES
from graft_server.models.rope_config import read_ropes
from graft_server.pooling.config import EmbeddingConfig, read_embedding_config
from graft_server.spec.model import ModelSpec
from graft_server.text.generation_config import read_suppressed_tokens
from graft_server.text.options import ExportOptions
from graft_server.weights.quantization.config import QuantizationConfig, read_quantization_config

ARCHITECTURE_ENDINGS = {
    "generate": ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"),
    "embed": ("Model", "ForMaskedLM", "ForPreTraining"),
    "token_classify": ("ForTokenClassification",),
}


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    spec: ModelSpec
    dtype: torch.dtype
    # For each layer; empty if no layer has RoPE.
    ropes: tuple[Rope, ...]
    # None unless sentence-transformers saved it.
    embedding: EmbeddingConfig | None
    quantization: QuantizationConfig
    suppressed_tokens: tuple[int, ...] = ()

    @property
    def export_options(self) -> ExportOptions:
        spec, embedding = self.spec, self.embedding.input if self.embedding else None
        return ExportOptions(spec.task == "generate", spec.vocab_size, spec.max_positions, embedding)


def read_config(folder: Path, quantize: str = "") -> ModelConfig:
    config = _parse(folder)
    text = config.get_text_config()
    # Gemma 4's family reads each layer's own config.
    is_heterogeneous = any(getattr(each, "is_heterogeneous", False) for each in (config, text))
    if is_heterogeneous and not config.model_type.startswith("gemma4"):
        raise RefusalError(
            "A config with per_layer_config is not served. Serve a model whose layers are alike."
        )
    spec = FAMILIES[config.model_type](config)
    # transformers follows this for every family, outside its modelling code.
    if spec.task == "generate" and any(getattr(each, "is_causal", None) is False for each in (config, text)):
        raise RefusalError(
            "A decoder is served with causal attention only, and this config has is_causal: false. "
            "To embed text, serve an encoder."
        )
    for architecture in config.architectures or ():
        if not architecture.endswith(ARCHITECTURE_ENDINGS[spec.task]):
            raise RefusalError(
                f"{architecture} is not served. Graft serves causal language models, and encoders that embed "
                "text or classify tokens."
            )
    ropes, dtype = _ropes(text, spec), config.dtype or text.dtype
    stated = (
        getattr(config, "quantization_config", None)
        or getattr(text, "quantization_config", None)
        # Where compressed-tensors wrote it at first.
        or getattr(config, "compression_config", None)
    )
    return ModelConfig(
        config.model_type,
        replace(spec, max_positions=max([spec.max_positions, *(rope.max_positions for rope in ropes)])),
        dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32,
        ropes,
        read_embedding_config(folder) if spec.task == "embed" else None,
        read_quantization_config(folder, stated, quantize),
        tuple(read_suppressed_tokens(folder, spec.vocab_size) or ()) if spec.task == "generate" else (),
    )


def _ropes(config: Any, spec: ModelSpec) -> tuple[Rope, ...]:
    if not spec.names.position_embedding:
        return read_ropes(config, spec) if len(spec.nope_layers) < spec.num_layers else ()
    if getattr(config, "rope_scaling", None):
        raise RefusalError(
            f"{config.model_type} has learned positions, and no RoPE to scale. Unset ROPE_SCALING."
        )
    return ()


def _parse(folder: Path) -> Any:
    file = folder / "config.json"
    stated, config = read_json(file), None
    try:
        if (model_type := stated.get("model_type")) in FAMILIES:
            # transformers reads only a file, and only one without a byte-order mark.
            with tempfile.TemporaryDirectory() as clean:
                Path(clean, file.name).write_text(json.dumps(stated))
                config = AutoConfig.from_pretrained(clean, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise classes of their own.
        raise RefusalError(f"{file} cannot be read: {first_line(error)}") from error
    if config is None:
        raise RefusalError(f"The model type {model_type!r} is not served. These are: {', '.join(FAMILIES)}.")
    return config
