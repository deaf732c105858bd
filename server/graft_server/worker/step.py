"""A step and its result, free of protobuf. The protocol documents the fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from graft_server.multimodal.inputs import ImageSpan
from graft_server.sampling.params import SamplingParams
from graft_server.sampling.position import TokenOutput
from graft_server.spec.model import TaskName

LAST_SAMPLED = -1
NO_ADAPTER = 0
NOT_FINITE = (
    "The model's output for this request is not finite. Check the adapter's weights and alpha; "
    "if the server runs in float16, use --dtype bfloat16 or float32."
)


@dataclass(slots=True)
class NewRequest:
    id: int
    adapter: int = NO_ADAPTER
    sampling: SamplingParams = field(default_factory=SamplingParams)
    prompt_length: int = 0
    cached_tokens: Sequence[int] = ()
    adapter_start: int = 0
    task: TaskName = "generate"
    state_slot: int = 0
    second_segment: int = 0
    instruction_length: int = 0
    images: Sequence[ImageSpan] = ()


@dataclass(slots=True)
class StepRow:
    request: int
    start: int
    tokens: list[int]
    new_blocks: Sequence[int] = ()
    samples: bool = False
    # The tokens that follow the scored positions.
    prompt_logprob_targets: Sequence[int] = ()
    token_bitmask: bytes | None = None
    # How many of the last tokens are speculation's drafts.
    num_draft_tokens: int = 0


@dataclass(slots=True)
class Step:
    rows: Sequence[StepRow] = ()
    added_requests: Sequence[NewRequest] = ()
    dropped_requests: Sequence[int] = ()
    installed_adapters: Sequence[int] = ()
    evicted_adapters: Sequence[int] = ()
    offloaded_adapters: Sequence[int] = ()
    # Each is from one state slot to another.
    restored_states: Sequence[tuple[int, int]] = ()
    saved_states: Sequence[tuple[int, int]] = ()
    # Each is a row's index, and the adapter whose Medusa heads propose its next draft tokens.
    proposals: Sequence[tuple[int, int]] = ()
    encoding_requests: Sequence[int] = ()
    encoding_s: float = 0


@dataclass(slots=True)
class EncodingResult:
    # By request, for those with nothing left to encode: why an image failed, or an empty text.
    encoded: dict[int, str]
    seconds: float


@dataclass(slots=True)
class RowResult:
    # The scored positions, then the sampled ones.
    outputs: list[TokenOutput] = field(default_factory=list)
    # Of a task other than generation, in the row that ends its prompt.
    values: list[float] | None = None
    failure: str | None = None
    # For a row among the step's proposals.
    drafts: list[int] | None = None
