"""Requests and replies. A value that breaks a rule raises `lorax.errors.ValidationError`."""

from enum import Enum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import TypedDict

from lorax.errors import ValidationError

ADAPTER_SOURCES = ["hub", "local", "s3", "pbase"]
MERGE_STRATEGIES = ["linear", "ties", "dare_linear", "dare_ties"]
MAJORITY_SIGN_METHODS = ["total", "frequency"]


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValidationError(message)


def _require_choice(name: str, value: str | None, choices: list[str]) -> None:
    _require(value is None or value in choices, f"`{name}` is {value!r}; use one of {', '.join(choices)}")


def _is_unset(value: object) -> bool:
    return value is None


class MergedAdapters(BaseModel):
    ids: list[str]
    weights: list[float]
    merge_strategy: str | None = None
    density: float
    majority_sign_method: str | None = None

    @model_validator(mode="after")
    def _check(self) -> "MergedAdapters":
        _require(self.ids, "`ids` needs at least one adapter")
        _require(len(self.weights) == len(self.ids), "`weights` needs one entry for each of `ids`")
        _require(0 <= self.density <= 1, "`density` must be from 0 to 1")
        _require_choice("merge_strategy", self.merge_strategy, MERGE_STRATEGIES)
        _require_choice("majority_sign_method", self.majority_sign_method, MAJORITY_SIGN_METHODS)
        return self


class ResponseFormatType(str, Enum):
    json_object = "json_object"
    json_schema = "json_schema"
    regex = "regex"
    text = "text"


class ResponseFormat(BaseModel):
    model_config = ConfigDict(use_enum_values=True)

    type: ResponseFormatType
    # BaseModel has a `schema` of its own.
    schema_spec: dict[str, Any] | None = Field(default=None, alias="schema", exclude_if=_is_unset)
    regex: str | None = Field(default=None, exclude_if=_is_unset)


class Parameters(BaseModel):
    adapter_id: str | None = None
    adapter_source: str | None = None
    merged_adapters: MergedAdapters | None = None
    api_token: str | None = Field(default=None, repr=False)
    do_sample: bool = False
    max_new_tokens: int | None = None
    ignore_eos_token: bool = False
    repetition_penalty: float | None = None
    return_full_text: bool = False
    stop: list[str] = []
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    truncate: int | None = None
    typical_p: float | None = None
    best_of: int | None = None
    watermark: bool = False
    details: bool = False
    decoder_input_details: bool = False
    return_k_alternatives: int | None = None
    response_format: ResponseFormat | None = None

    @model_validator(mode="after")
    def _check(self) -> "Parameters":
        _require_choice("adapter_source", self.adapter_source, ADAPTER_SOURCES)
        _require(
            self.adapter_id is None or self.merged_adapters is None,
            "Give `adapter_id` or `merged_adapters`, not both",
        )
        for name in ("best_of", "repetition_penalty", "return_k_alternatives", "top_k", "truncate"):
            _require((value := getattr(self, name)) is None or value > 0, f"`{name}` must be above 0")
        for name in ("seed", "temperature"):
            _require((value := getattr(self, name)) is None or value >= 0, f"`{name}` must be 0 or more")
        for name in ("top_p", "typical_p"):
            _require(
                (value := getattr(self, name)) is None or 0 < value < 1,
                f"`{name}` must be above 0 and below 1",
            )
        if (self.best_of or 1) > 1:
            controls = (self.temperature, self.top_k, self.top_p, self.typical_p)
            samples = self.do_sample or any(control is not None for control in controls)
            _require(samples, "`best_of` above 1 needs sampling: set `do_sample` or `temperature`")
            _require(
                self.seed is None, "`best_of` above 1 cannot have a `seed`, which would make all the same"
            )
        return self


class _Envelope(BaseModel):
    inputs: Any
    parameters: Parameters | None = None
    stream: bool = False

    @model_validator(mode="after")
    def _check(self) -> "_Envelope":
        _require(self.inputs, "`inputs` must not be empty")
        if self.stream and self.parameters:
            _require((self.parameters.best_of or 1) == 1, "`best_of` above 1 cannot be streamed")
        return self


class Request(_Envelope):
    inputs: str


class BatchRequest(_Envelope):
    inputs: list[str]


class InputToken(BaseModel):
    id: int
    text: str
    # None for the prompt's first token.
    logprob: float | None = None


class AlternativeToken(BaseModel):
    id: int
    text: str
    logprob: float


class Token(BaseModel):
    id: int
    text: str
    logprob: float
    special: bool
    alternative_tokens: list[AlternativeToken] | None = None


class FinishReason(str, Enum):
    Length = "length"
    EndOfSequenceToken = "eos_token"
    StopSequence = "stop_sequence"


class BestOfSequence(BaseModel):
    generated_text: str
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None = None
    prefill: list[InputToken]
    tokens: list[Token]


class StreamDetails(BaseModel):
    finish_reason: FinishReason
    prompt_tokens: int
    generated_tokens: int
    seed: int | None = None


class Details(StreamDetails):
    prefill: list[InputToken]
    tokens: list[Token]
    # The sequences that lost.
    best_of_sequences: list[BestOfSequence] | None = None


class Response(BaseModel):
    generated_text: str
    details: Details | None = None


class StreamResponse(BaseModel):
    token: Token
    # Both None until the last token.
    generated_text: str | None = None
    details: StreamDetails | None = None


class DeployedModel(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_id: str
    sha: str


class EmbedResponse(BaseModel):
    embeddings: list[float] | None


class ClassifyResponse(BaseModel):
    entities: list[dict[str, Any]] | None


class PoolingOptions(TypedDict, total=False):
    """The keywords of every call that embeds, classifies or scores."""

    adapter_id: str | None
    adapter_source: str | None
    merged_adapters: MergedAdapters | None
    api_token: str | None
    prompt_name: str | None
    instruction: str | None
    truncate: bool | None


PoolingTask = Literal["embed", "classify", "token_embed", "token_classify"]


class Classification(BaseModel):
    # The likeliest.
    label: str
    probs: list[float]


class Prediction(BaseModel):
    label: str
    score: float


class RerankResult(BaseModel):
    index: int
    document: str
    relevance_score: float
