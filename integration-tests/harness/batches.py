"""Batches for tests of single kernels, which have one cache group."""

from typing import NamedTuple

from graft_server.kernels.batch import ForwardBatch


class Row(NamedTuple):
    tokens: list
    start: int
    blocks: list
    adapter: object
    prompt_length: int = 0


def prepare(kernels, rows):
    batch = ForwardBatch()
    for row in rows:
        batch.add_row(row.tokens, row.start, [row.blocks], row.adapter, row.prompt_length)
    return kernels.prepare_batch(batch)
