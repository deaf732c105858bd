"""The values that OpenAI's routes take for the sampling fields that a request leaves out."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from graft_common.errors import LaunchError
from graft_common.files import read_object
from graft_launcher.config.flags.openai import OpenAiFlags


class SamplingDefaults(BaseModel):
    """What vLLM reads of a generation_config.json."""

    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, allow_inf_nan=False)
    max_new_tokens: int | None = Field(None, ge=1)


def read_overrides(flags: OpenAiFlags) -> dict[str, Any]:
    if flags.override_generation_config is None:
        return {}
    if flags.generation_config == "lorax":
        raise LaunchError("--override-generation-config needs --generation-config auto or vllm.")
    try:
        given = SamplingDefaults.model_validate_json(flags.override_generation_config, extra="forbid")
    except ValidationError as error:
        raise LaunchError(
            f"--override-generation-config is not valid: {_cause(error)}. "
            f"It takes a JSON object with {', '.join(SamplingDefaults.model_fields)}."
        ) from None
    return given.model_dump(exclude_unset=True)


def sampling_defaults(flags: OpenAiFlags, model_folder: Path) -> str | None:
    """As JSON, or None for LoRAX's."""
    if flags.generation_config == "lorax":
        return None
    own = read_object(model_folder / "generation_config.json") if flags.generation_config == "auto" else {}
    try:
        defaults = SamplingDefaults.model_validate(own | read_overrides(flags))
    except ValidationError as error:
        raise LaunchError(
            f"The model's generation_config.json is not valid: {_cause(error)}. "
            "To ignore it, use --generation-config vllm."
        ) from None
    return json.dumps(defaults.model_dump(exclude_none=True))


def _cause(error: ValidationError) -> str:
    first = error.errors()[0]
    return ": ".join([*map(str, first["loc"]), first["msg"]])
