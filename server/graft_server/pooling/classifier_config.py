"""Reads a classifier's labels and activation from a config.json."""

from dataclasses import replace
from typing import Any

from graft_common.errors import RefusalError
from graft_server.spec.classifiers import ClassifierConfig

PROBLEM_TYPES = ("regression", "single_label_classification", "multi_label_classification")
SCORE_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh")


def read_classifier_config(stated: dict[str, Any], fallback: ClassifierConfig) -> ClassifierConfig:
    """What it does not state comes from `fallback`."""
    problem_type = stated.get("problem_type")
    if problem_type not in (None, *PROBLEM_TYPES):
        raise RefusalError(
            f"config.json has the problem_type {problem_type!r:.80}. Use one of {', '.join(PROBLEM_TYPES)}."
        )
    # Earlier versions of sentence-transformers kept the activation here, in either place.
    own = stated.get("sentence_transformers")
    activation = own.get("activation_fn") if isinstance(own, dict) else None
    found: dict[str, Any] = {
        "labels": _labels(stated.get("id2label")),
        "problem_type": problem_type,
        "score_activation": score_activation(
            activation or stated.get("sbert_ce_default_activation_function")
        ),
        "pad_token_id": read_pad_token(stated),
    }
    return replace(fallback, **{name: value for name, value in found.items() if value is not None})


def read_pad_token(stated: dict[str, Any]) -> int | None:
    text = stated["text_config"] if isinstance(stated.get("text_config"), dict) else stated
    token = text.get("pad_token_id")
    return token if type(token) is int and 0 <= token < 2**32 else None


def score_activation(path: Any) -> str | None:
    """From the path of one of torch's modules."""
    if path is None:
        return None
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in SCORE_ACTIVATIONS:
        raise RefusalError(
            f"The cross-encoder's activation {path!r:.80} is not served. Of torch's, these are: "
            f"{', '.join(SCORE_ACTIVATIONS)}."
        )
    return name.lower()


def _labels(id2label: Any) -> tuple[str, ...] | None:
    if not id2label:
        return None
    by_id = {str(key): label for key, label in id2label.items()} if isinstance(id2label, dict) else {"": ""}
    if by_id.keys() != set(map(str, range(len(by_id)))):
        raise RefusalError(
            'In config.json, id2label must name each class from 0 up, as in {"0": "no", "1": "yes"}.'
        )
    # JSON can spell half of a character, which no message to the router can hold.
    return tuple(str(by_id[str(index)]).encode(errors="replace").decode() for index in range(len(by_id)))
