"""Between the protocol's packed arrays and the runner's dataclasses."""

import json
from collections.abc import Sequence
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

from graft_proto import shard_pb2 as pb
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.adapters.merging import Merge
from graft_server.multimodal.inputs import ImageFile, ImageSpan
from graft_server.pooling.pooler import Heads
from graft_server.sampling.params import SamplingParams, ThinkingBudget
from graft_server.spec.cache_groups import CacheGroup
from graft_server.spec.model import TaskName
from graft_server.worker.plan import Plan
from graft_server.worker.step import EncodingResult, NewRequest, RowResult, Step, StepRow

TASKS: dict[TaskName, pb.Task.ValueType] = {
    "generate": pb.TASK_GENERATE,
    "embed": pb.TASK_EMBED,
    "classify": pb.TASK_CLASSIFY,
    "token_embed": pb.TASK_EMBED_TOKENS,
    "token_classify": pb.TASK_CLASSIFY_TOKENS,
}
TASK_NAMES = {number: name for name, number in TASKS.items()}


def read_plan(message: pb.Plan) -> Plan:
    return Plan(
        **_values(
            message, Plan, head_bounds=tuple(message.head_bounds), layer_bounds=tuple(message.layer_bounds)
        )
    )


def read_adapter_files(message: pb.PrepareAdapterRequest) -> Path | Merge:
    if not message.HasField("merge"):
        return Path(message.folder)
    return Merge(**_values(message.merge, Merge, folders=list(map(Path, message.merge.folders))))


def write_adapter(adapter: LoadedAdapter) -> pb.PreparedAdapter:
    message = pb.PreparedAdapter(
        bytes=adapter.nbytes,
        warnings=[each.encode(errors="replace").decode() for each in adapter.warnings],
        vocab_size=adapter.vocab_size,
        invocation_tokens=adapter.invocation_tokens,
        heads=write_heads(adapter.heads) if adapter.heads else (),
        medusa_heads=len(adapter.medusa.blocks) if adapter.medusa else 0,
    )
    if adapter.text:
        message.text.settings = json.dumps(adapter.text.settings)
        if own := adapter.text.tokenizer:
            message.text.tokenizer_file, message.text.tokenizer_digest = str(own.file), own.digest
    return message


def write_heads(heads: Heads) -> list[pb.Head]:
    messages = {task: pb.Head(task=TASKS[task]) for task in heads.tasks}
    for task, pooler in heads.poolers.items():
        message = messages[task]
        message.width, message.normalizes = pooler.width, pooler.normalizes
        message.reads_last_token_only = pooler.reads_last_token_only
        if classes := pooler.classes:
            message.labels.extend(classes.labels)
            message.activation = pb.Activation.Value(f"ACTIVATION_{classes.activation.upper()}")
            message.score_activation = pb.Activation.Value(f"ACTIVATION_{classes.score_activation.upper()}")
            if classes.pad_token is not None:
                message.pad_token = classes.pad_token
    return list(messages.values())


def write_cache_groups(groups: Sequence[CacheGroup]) -> list[pb.CacheGroup]:
    return [pb.CacheGroup(window=group.window or 0, layers=group.layers) for group in groups]


def read_image(message: pb.ImageFile) -> ImageFile:
    return ImageFile(Path(message.path), message.cache_key, message.width, message.height)


def write_span(span: ImageSpan) -> pb.ImageSpan:
    image = span.image
    file = pb.ImageFile(
        path=str(image.path), cache_key=image.cache_key, width=image.width, height=image.height
    )
    return pb.ImageSpan(image=file, start=span.start, length=span.length)


def read_step(message: pb.Step) -> Step:
    tokens, blocks, targets = (
        iter(message.tokens),
        iter(message.new_blocks),
        iter(message.prompt_logprob_targets),
    )
    columns = (
        message.starts,
        message.lengths,
        message.new_block_counts,
        message.samples,
        message.prompt_logprob_counts,
    )
    rows = [
        StepRow(
            request,
            start,
            list(islice(tokens, length)),
            list(islice(blocks, block_count)),
            samples,
            list(islice(targets, score_count)),
        )
        for request, (start, length, block_count, samples, score_count) in zip(
            message.requests, zip(*columns, strict=True), strict=True
        )
    ]
    for row, num_draft_tokens in zip(rows, message.draft_counts, strict=True):
        row.num_draft_tokens = num_draft_tokens
    for mask in message.masks:
        rows[mask.row].token_bitmask = mask.allowed
    added = [
        NewRequest(
            new.id,
            new.adapter,
            _read_sampling(new.sampling),
            new.prompt_length,
            new.cached_tokens,
            new.adapter_start,
            TASK_NAMES[new.task],
            new.state_slot,
            new.second_segment,
            new.instruction_length,
            [ImageSpan(read_image(span.image), span.start, span.length) for span in new.images],
        )
        for new in message.added_requests
    ]
    return Step(
        rows,
        added,
        message.dropped_requests,
        message.installed_adapters,
        message.evicted_adapters,
        message.offloaded_adapters,
        [(copy.source, copy.target) for copy in message.restored_states],
        [(copy.source, copy.target) for copy in message.saved_states],
        [(proposal.row, proposal.adapter) for proposal in message.proposals],
        message.encoding_requests,
        message.encoding_s,
    )


def write_reply(
    step: pb.Step, results: Sequence[RowResult], encoding: EncodingResult | None = None
) -> pb.StepReply:
    outputs = [output for result in results for output in result.outputs]
    top_logprobs = [pair for output in outputs for pair in output.top_logprobs]
    reply = pb.StepReply(
        epoch=step.epoch,
        number=step.number,
        tokens=[output.token for output in outputs],
        logprobs=[output.logprob for output in outputs],
        top_counts=[len(output.top_logprobs) for output in outputs],
        top_tokens=[token for token, _ in top_logprobs],
        top_logprobs=[logprob for _, logprob in top_logprobs],
        ranks=[output.rank for output in outputs if output.rank is not None],
        failures=[
            pb.RowFailure(row=row, message=each.failure) for row, each in enumerate(results) if each.failure
        ],
        outputs=[pb.PoolingOutput(values=each.values) for each in results if each.values is not None],
        drafts=[pb.DraftTokens(tokens=each.drafts) for each in results if each.drafts is not None],
    )
    if encoding:
        reply.encoding_s = encoding.seconds
        for request, failure in encoding.encoded.items():
            reply.encoded_requests.add(id=request, failure=failure)
    return reply


def _read_sampling(message: pb.Sampling) -> SamplingParams:
    budget = message.thinking_budget
    return SamplingParams(
        **_values(
            message,
            SamplingParams,
            logit_bias=dict(message.logit_bias),
            end_tokens=tuple(message.end_tokens),
            allowed_tokens=tuple(message.allowed_tokens),
            bad_words=[list(word.tokens) for word in message.bad_words],
            thinking_budget=ThinkingBudget(budget.tokens, [*budget.open], [*budget.close])
            if budget.close
            else None,
            logprob_tokens=tuple(message.logprob_tokens),
        )
    )


def _values(message: object, like: type, **converted: object) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in fields(like)} | converted
