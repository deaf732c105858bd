"""Reads a model's config through transformers, and refuses what cannot be served."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from graft_common.errors import RefusalError
from graft_common.files import read_json
from graft_server.layers.rope import Rope, length_regimes
from graft_server.models.checkpoint_task import with_task
from graft_server.models.families import FAMILIES
from graft_server.models.footprint import step_bytes_per_token, step_fixed_bytes
from graft_server.models.rope_config import read_ropes
from graft_server.models.transformers_impl.source import find_source, parse_config
from graft_server.models.transformers_impl.spec import SurveyedSpec, surveyed_spec
from graft_server.models.transformers_impl.survey import Survey, survey
from graft_server.pooling.config import MODULES, PoolingConfig
from graft_server.spec.model import ModelSpec
from graft_server.text.generation_config import read_suppressed_tokens
from graft_server.text.options import ExportOptions
from graft_server.weights.quantization.config import QuantizationConfig, read_quantization_config

PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
OWN_CODE_NOTICE = (
    "The model has code of its own (auto_map), which is not run. Its results are those of transformers "
    "without trust_remote_code."
)


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    spec: ModelSpec
    dtype: torch.dtype
    # For each layer; empty if no layer has RoPE.
    ropes: tuple[Rope, ...]
    # None unless sentence-transformers saved it.
    pooling: PoolingConfig | None
    quantization: QuantizationConfig
    suppressed_tokens: tuple[int, ...] = ()
    # None for a native family.
    survey: Survey | None = None
    notices: tuple[str, ...] = ()

    @property
    def model_impl(self) -> str:
        return "transformers" if self.survey else "native"

    @property
    def rope_regimes(self) -> tuple[int, bool]:
        """The longest prompt whose length has no effect, or zero; and whether all longer ones act alike."""
        if self.survey:
            return self.survey.context.rope_fixed_until, self.survey.context.rope_has_two_regimes
        return length_regimes(self.ropes)

    @property
    def step_bytes(self) -> tuple[int, int]:
        """For each token of a step, and beside those."""
        spec = self.spec
        if isinstance(spec, SurveyedSpec):
            return spec.step_bytes_per_token, step_fixed_bytes(spec) + spec.extra_fixed_bytes
        return step_bytes_per_token(spec), step_fixed_bytes(spec)

    @property
    def export_options(self) -> ExportOptions:
        spec, pooling_input = self.spec, self.pooling.input if self.pooling else None
        return ExportOptions(
            spec.task == "generate", spec.vocab_size, spec.max_positions, pooling_input, bool(spec.vision)
        )


def read_config(
    folder: Path, quantize: str = "", model_impl: str = "auto", trust_remote_code: bool = False
) -> ModelConfig:
    file = folder / "config.json"
    stated = read_json(file)
    if not isinstance(stated, dict):
        raise RefusalError(f"{file} cannot be read: it must hold a JSON object.")
    model_type = stated.get("model_type")
    is_native = isinstance(model_type, str) and model_type in FAMILIES
    if model_impl == "native" and not is_native:
        raise RefusalError(
            f"The model type {model_type!r} is not served with --model-impl native. Leave that flag out, or "
            f"serve one of these: {', '.join(FAMILIES)}."
        )
    if model_impl == "transformers" or not is_native:
        return _read_for_transformers(folder, quantize, trust_remote_code)
    config = parse_config(file, stated)
    try:
        return _read_native(folder, config, quantize)
    except RefusalError as refusal:
        # transformers' code would only generate.
        if model_impl == "native" or (folder / MODULES).exists():
            raise
        try:
            fallback = _read_for_transformers(folder, quantize, trust_remote_code)
        except RefusalError:
            raise refusal from None
        notice = f"transformers' code serves this model, since Graft's own does not: {refusal}"
        return replace(fallback, notices=(notice,))


def _read_for_transformers(folder: Path, quantize: str, trust_remote_code: bool) -> ModelConfig:
    found = _survey_once(folder, (folder / "config.json").read_bytes(), trust_remote_code)
    source = found.source
    quantization = _quantization(folder, source.config, quantize)
    spec = surveyed_spec(found)
    if quantization.fp8_cache and (not found.attention_layers or quantization.cache_format):
        notice = "The KV cache is not in FP8: on transformers' code that takes paged attention and no scales."
        quantization = replace(quantization, fp8_cache=False, notices=(*quantization.notices, notice))
    suppressed = tuple(read_suppressed_tokens(folder, spec.vocab_size) or ())
    dtype = _dtype(source.config, quantization)
    return ModelConfig(source.config.model_type, spec, dtype, (), None, quantization, suppressed, found)


@lru_cache(maxsize=1)
def _survey_once(folder: Path, config_file: bytes, trust_remote_code: bool) -> Survey:
    """A shard reads the config three times as it starts, and a survey takes seconds."""
    return survey(find_source(folder, trust_remote_code))


def _read_native(folder: Path, config: Any, quantize: str) -> ModelConfig:
    text = config.get_text_config()
    # Gemma 4's family reads each layer's own config.
    is_heterogeneous = any(getattr(each, "is_heterogeneous", False) for each in (config, text))
    if is_heterogeneous and not config.model_type.startswith("gemma4"):
        raise RefusalError(
            "A config with per_layer_config is not served. Serve a model whose layers are alike."
        )
    spec = FAMILIES[config.model_type](config)
    # transformers follows this for every family, outside its modelling code.
    if not spec.is_encoder and any(getattr(each, "is_causal", None) is False for each in (config, text)):
        raise RefusalError(
            "A decoder is served with causal attention only, and this config has is_causal: false. "
            "To attend both ways, serve an encoder."
        )
    spec, pooling = with_task(spec, config, folder)
    notices = [OWN_CODE_NOTICE] * (spec.task != "generate" and bool(getattr(config, "auto_map", None)))
    if spec.task != "generate":
        spec = replace(spec, vision=None)
    elif spec.vision and not any((folder / name).exists() for name in PROCESSOR_CONFIGS):
        spec = replace(spec, vision=None)
        notices.append(f"This model serves text only, since it has no {PROCESSOR_CONFIGS[0]}.")
    ropes, quantization = _ropes(text, spec), _quantization(folder, config, quantize)
    return ModelConfig(
        config.model_type,
        replace(spec, max_positions=max([spec.max_positions, *(rope.max_positions for rope in ropes)])),
        _dtype(config, quantization),
        ropes,
        pooling,
        quantization,
        tuple(read_suppressed_tokens(folder, spec.vocab_size) or ()) if spec.task == "generate" else (),
        notices=tuple(notices),
    )


def _dtype(config: Any, quantization: QuantizationConfig) -> torch.dtype:
    dtype: torch.dtype = config.dtype or config.get_text_config().dtype
    # gpt-oss's config states none. Taken for float32, it would run in float16 on a GPU.
    if not dtype and quantization.name == "mxfp4":
        return torch.bfloat16
    return dtype if dtype in (torch.float16, torch.bfloat16) else torch.float32


def _quantization(folder: Path, config: Any, quantize: str) -> QuantizationConfig:
    stated = (
        getattr(config, "quantization_config", None)
        or getattr(config.get_text_config(), "quantization_config", None)
        # Where compressed-tensors wrote it at first.
        or getattr(config, "compression_config", None)
    )
    return read_quantization_config(folder, stated, quantize)


def _ropes(config: Any, spec: ModelSpec) -> tuple[Rope, ...]:
    if not spec.names.position_embedding:
        return read_ropes(config, spec) if len(spec.nope_layers) < spec.num_layers else ()
    if getattr(config, "rope_scaling", None):
        raise RefusalError(
            f"{config.model_type} has learned positions, and no RoPE to scale. Unset ROPE_SCALING."
        )
    return ()
