"""The calls that embed, classify and score, for both clients. No I/O."""

import base64
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic_core import to_jsonable_python

from lorax.errors import ValidationError
from lorax.types import (
    Classification,
    ClassifyResponse,
    EmbedResponse,
    PoolingOptions,
    PoolingTask,
    Prediction,
    RerankResult,
)

Result = TypeVar("Result")
Messages = list[dict[str, Any]]
Values = list[float] | list[list[float]]

ADAPTER_OPTIONS = ("adapter_id", "adapter_source", "merged_adapters", "api_token")


@dataclass(frozen=True)
class Call(Generic[Result]):
    path: str
    body: dict[str, Any]
    # From the reply's JSON.
    read: Callable[[Any], Result]


def embed(text: str, dimensions: int | None, options: PoolingOptions) -> Call[EmbedResponse]:
    return Call("/embed", _body(options, inputs=text, dimensions=dimensions), EmbedResponse.model_validate)


def embed_batch(
    texts: Sequence[str], dimensions: int | None, options: PoolingOptions
) -> Call[list[EmbedResponse]]:
    def read(item: dict[str, Any]) -> EmbedResponse:
        packed = base64.b64decode(item["embedding"])
        return EmbedResponse(embeddings=list(struct.unpack(f"<{len(packed) // 4}f", packed)))

    body = _body(options, input=texts, dimensions=dimensions, encoding_format="base64")
    return Call("/v1/embeddings", body, _each_of("data", read))


def entities(text: str, options: PoolingOptions) -> Call[ClassifyResponse]:
    return Call("/classify", _body(options, inputs=text), lambda reply: ClassifyResponse(entities=reply))


def entities_batch(texts: Sequence[str], options: PoolingOptions) -> Call[list[ClassifyResponse]]:
    body = _body(options, inputs=texts)
    return Call("/classify_batch", body, lambda reply: [ClassifyResponse(entities=each) for each in reply])


def classify_texts(
    inputs: str | Sequence[str] | Messages, use_activation: bool, options: PoolingOptions
) -> Call[list[Classification]]:
    body = _body(options, **_texts_or_chat(inputs), use_activation=use_activation)
    return Call("/classify", body, _each_of("data", Classification.model_validate))


def predict(
    text: str, text_pair: str | None, raw_scores: bool, options: PoolingOptions
) -> Call[list[Prediction]]:
    body = _body(options, inputs=text if text_pair is None else [text, text_pair], raw_scores=raw_scores)
    return Call("/predict", body, lambda reply: list(map(Prediction.model_validate, reply)))


def score(
    queries: str | Sequence[str],
    documents: str | Sequence[str],
    use_activation: bool,
    options: PoolingOptions,
) -> Call[list[float]]:
    body = _body(options, queries=queries, documents=documents, use_activation=use_activation)
    return Call("/score", body, _each_of("data", lambda item: float(item["score"])))


def rerank(
    query: str, documents: Sequence[str], top_n: int | None, use_activation: bool, options: PoolingOptions
) -> Call[list[RerankResult]]:
    def read(item: dict[str, Any]) -> RerankResult:
        return RerankResult(document=documents[item["index"]], **item)

    fields = {"top_n": top_n, "use_activation": use_activation, "return_documents": False}
    return Call(
        "/rerank", _body(options, query=query, documents=documents, **fields), _each_of("results", read)
    )


def pool(
    inputs: str | Sequence[str] | Messages,
    task: PoolingTask | None,
    use_activation: bool,
    options: PoolingOptions,
) -> Call[list[Values]]:
    body = _body(options, **_texts_or_chat(inputs), task=task, use_activation=use_activation)
    return Call("/pooling", body, _each_of("data", lambda item: item["data"]))


def _texts_or_chat(inputs: str | Sequence[str] | Messages) -> dict[str, Any]:
    return {"messages" if inputs and isinstance(inputs[0], dict) else "input": inputs}


def _each_of(field: str, read: Callable[[Any], Result]) -> Callable[[Any], list[Result]]:
    return lambda reply: [read(item) for item in reply[field]]


def _body(options: PoolingOptions, **fields: Any) -> dict[str, Any]:
    if unknown := sorted(options.keys() - PoolingOptions.__annotations__.keys()):
        raise TypeError(f"Unexpected keyword {unknown[0]!r}; use {', '.join(PoolingOptions.__annotations__)}")
    if "inputs" in fields and not fields["inputs"]:
        raise ValidationError("`inputs` must not be empty")
    given = {name: value for name, value in {**fields, **options}.items() if value is not None}
    # Where LoRAX reads them too.
    parameters = {name: given.pop(name) for name in ADAPTER_OPTIONS if name in given}
    body: dict[str, Any] = to_jsonable_python(given | {"parameters": parameters or None})
    return body
