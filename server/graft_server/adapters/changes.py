"""What an adapter does to a whole model, free of its trainer's names and of ranks."""

from dataclasses import dataclass, field

from torch import Tensor

from graft_server.adapters.peft.tensors import Module
from graft_server.spec.model import ModelSpec, TaskName
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import ModelLayout, matrix


@dataclass(frozen=True)
class BaseModel:
    id: str
    spec: ModelSpec
    layout: ModelLayout
    checkpoint: Checkpoint

    @property
    def is_split(self) -> bool:
        """Whether several ranks share each layer."""
        return len(self.layout.embedding.slices[0].rows) < self.spec.vocab_size

    def table(self, of_head: bool) -> Tensor:
        """All rows of the embedding or the head, mapped from the checkpoint."""
        spec = self.spec
        shares_embedding = spec.tie_word_embeddings or not of_head
        names = spec.names.in_body(spec.names.embedding) * shares_embedding + [spec.names.head]
        rows = spec.vocab_size if of_head else spec.embedding_rows
        return self.checkpoint.matrix(matrix(names, rows, spec.hidden_size))

    def head_bias(self) -> Tensor:
        return self.checkpoint.parameter([self.spec.names.head], "bias", (self.spec.vocab_size,)).float()


@dataclass(frozen=True)
class MatrixChange:
    """A is [rank, inputs] and B is [outputs, rank]; for stacked experts both have the expert first."""

    tensors: Module
    scale: float


@dataclass
class TableChange:
    """To the embedding or the head. The embedding's inputs are tokens; the head's outputs are."""

    # Whole rows by token id, to which the LoRA then applies as to any other.
    rows: dict[int, Tensor] = field(default_factory=dict)
    lora: MatrixChange | None = None
    # A head's whole bias, if it was saved.
    bias: Tensor | None = None

    def __bool__(self) -> bool:
        return bool(self.rows or self.lora) or self.bias is not None


@dataclass
class AdapterChanges:
    vocab_size: int
    # What it was trained for, unless that is the base model's task.
    task: TaskName | None = None
    # Whether its requests may use the LM head, if the model has one.
    keeps_lm_head: bool = True
    # By the part's name in `ClassifierSpec.parts`.
    classifier: dict[str, MatrixChange] = field(default_factory=dict)
    # By the parameter's name.
    matrices: dict[str, MatrixChange] = field(default_factory=dict)
    norms: dict[str, Module] = field(default_factory=dict)
    embedding: TableChange = field(default_factory=TableChange)
    head: TableChange = field(default_factory=TableChange)
    # Those of a vision tower that belong to no linear layer, by their names there.
    tower_parameters: dict[str, Tensor] = field(default_factory=dict)
    # Why its requests may have no images, if so.
    image_refusal: str = ""
    invocation_tokens: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def changes_tower(self, base: BaseModel) -> bool:
        has_matrices = any(map(base.layout.is_in_tower, self.matrices))
        return bool(self.tower_parameters or self.image_refusal or has_matrices)

    def is_plain_lora(self, base: BaseModel) -> bool:
        """Whether it does nothing but add scale * BA to weights."""
        loras = [*self.matrices.values(), *self.classifier.values(), self.embedding.lora, self.head.lora]
        replaces = (
            self.norms or self.embedding.rows or self.head.rows or self.vocab_size != base.spec.vocab_size
        )
        return (
            not replaces
            and not self.tower_parameters
            and self.head.bias is None
            and all(each.tensors.keys() == {"a", "b"} for each in loras if each)
        )
