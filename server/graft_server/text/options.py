"""What a tokenizer is exported for. It passes to another process as JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from graft_server.pooling.input_config import InputConfig


@dataclass(frozen=True)
class ExportOptions:
    generates: bool
    vocab_size: int
    max_positions: int
    pooling_input: InputConfig | None = None
    takes_images: bool = False
    # For an adapter's tokenizer: whether the base model's starts a prompt with BOS.
    base_adds_bos: bool = False

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = json.loads(text)
        stated = fields["pooling_input"]
        return cls(**fields | {"pooling_input": stated and InputConfig(**stated)})
