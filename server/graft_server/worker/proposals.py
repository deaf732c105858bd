"""Draft tokens from Medusa heads. The router keeps them, and sends them back in the request's next row."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch

from graft_server.adapters.loaded import LoadedAdapter
from graft_server.kernels.interface import Kernels
from graft_server.models.interface import Model
from graft_server.worker.step import RowResult, Step, StepRow
from graft_server.worker.tasks import Task


def propose_drafts(
    step: Step,
    results: Sequence[RowResult],
    tasks: Mapping[int, Task],
    installed: Mapping[int, LoadedAdapter],
    model: Model,
    kernels: Kernels,
) -> None:
    """Fills them into the step's results, while the model still has the step's hidden states."""
    assert model.logits_head
    ends = list(accumulate(len(row.tokens) for row in step.rows))
    rows_by_adapter = defaultdict(list)
    for index, handle in step.proposals:
        rows_by_adapter[handle].append(index)
    for handle, indices in rows_by_adapter.items():
        medusa = installed[handle].medusa
        assert medusa
        kept_ends = [ends[index] - _rejected(step.rows[index], results[index]) for index in indices]
        states = torch.cat([model.hidden_states(end - 1, end) for end in kept_ends])
        adapters = [tasks[step.rows[index].request].request.adapter for index in indices]
        proposed = medusa.propose(kernels, model.logits_head, states, adapters)
        for index, adapter, tokens in zip(indices, adapters, proposed, strict=True):
            # The server's default heads may know tokens that the request's own adapter lacks.
            vocab_size = adapter.vocab_size if adapter else model.spec.vocab_size
            results[index].drafts = [min(token, vocab_size - 1) for token in tokens]


def _rejected(row: StepRow, result: RowResult) -> int:
    """How many of the row's drafts lie at or after the first that differs from its sample."""
    count = row.num_draft_tokens
    pairs = zip(row.tokens[len(row.tokens) - count :], result.outputs[-count - 1 :], strict=False)
    return count - next((at for at, (draft, sampled) in enumerate(pairs) if draft != sampled.token), count)
