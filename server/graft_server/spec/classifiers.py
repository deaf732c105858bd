"""The heads that transformers puts on a family to classify texts or tokens."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from graft_server.kernels.interface import Activation


class ClassifierPart(NamedTuple):
    # The names that its module goes by.
    modules: tuple[str, ...]
    # Of its weight. A bias has the first size.
    shape: tuple[int, ...]
    biased: bool


@dataclass(frozen=True)
class ClassifierSpec:
    """Pools, then applies `dense`, the activation and `norm` if it has them, and `output` last."""

    # A pooling mode, or None to classify each token.
    pooling: str | None
    output: tuple[str, ...] = ("classifier",)
    output_bias: bool = True
    dense: tuple[str, ...] = ()
    dense_bias: bool = True
    activation: Activation | Literal["tanh"] = "tanh"
    norm: tuple[str, ...] = ()
    norm_bias: bool = False

    def parts(self, hidden_size: int, num_labels: int) -> dict[str, ClassifierPart]:
        parts = {
            "dense": ClassifierPart(self.dense, (hidden_size, hidden_size), self.dense_bias),
            "norm": ClassifierPart(self.norm, (hidden_size,), self.norm_bias),
            "output": ClassifierPart(self.output, (num_labels, hidden_size), self.output_bias),
        }
        return {name: part for name, part in parts.items() if part.modules}


@dataclass(frozen=True)
class ClassifierConfig:
    """What a config.json says of its classifier."""

    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    # What sentence-transformers' CrossEncoder applies to its logits.
    score_activation: str | None = None
    pad_token_id: int | None = None


DECODER_SEQUENCE_CLASSIFIER = ClassifierSpec("lasttoken", ("score",), output_bias=False)
DECODER_TOKEN_CLASSIFIER = ClassifierSpec(None, ("score", "classifier"))
