"""Judges one family."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks.families import comparison
from benchmarks.families.tiny_model import load_model, write_adapter, write_model
from graft_common.errors import RefusalError, first_line
from graft_server.models.families import FAMILIES
from graft_server.models.transformers_impl.model import TransformersModel
from graft_server.worker.step import NO_ADAPTER

Outcome = Literal["served", "refused", "wrong", "failed", "not built"]
# An adapter that changes less than this would pass even if it were dropped.
MIN_ADAPTER_EFFECT = 10 * comparison.TOLERANCE


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    way: str = ""
    difference: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Verdict:
    family: str
    transformers: Result
    # None if the family has no native code.
    native: Result | None = None


def judge(family: str) -> Verdict:
    with tempfile.TemporaryDirectory() as scratch:
        model, adapter = Path(scratch, "model"), Path(scratch, "adapter")
        try:
            write_model(model, family)
            references = write_adapter(adapter, load_model(model)), load_model(model)
            _require_effect(*references)
        except Exception as error:  # The family's own code fails in any way that it likes.
            return Verdict(family, Result("not built", note=f"{type(error).__name__}: {first_line(error)}"))
        # The causal form of a multimodal family may have another type.
        is_native = references[1].config.model_type in FAMILIES and family in FAMILIES
        results = [
            _compare(model, adapter, references, model_impl)
            for model_impl in ["transformers"] + ["native"] * is_native
        ]
        return Verdict(family, *(replace(each, note=each.note.replace(scratch, "")) for each in results))


@torch.no_grad()
def _require_effect(adapted: Any, base: Any) -> None:
    prompt = torch.tensor(comparison.prompts(256)[:1])
    first, second = (
        each(input_ids=prompt, use_cache=False).logits.log_softmax(-1) for each in (adapted, base)
    )
    if not (effect := (first - second).nan_to_num().abs().max()) > MIN_ADAPTER_EFFECT:
        raise ValueError(f"its adapter changes logprobs by only {effect:.1e}")


def _compare(model: Path, adapter: Path, references: tuple[Any, Any], model_impl: str) -> Result:
    try:
        shard = comparison.start_shard(model, model_impl)
        outputs = comparison.generate(shard, [comparison.install(shard, adapter), NO_ADAPTER])
    except RefusalError as refusal:
        return Result("refused", note=str(refusal))
    except Exception as error:  # A fault of Graft's, which the table must show.
        return Result("failed", note=f"{type(error).__name__}: {first_line(error)}")
    largest = max(map(comparison.difference, references, comparison.prompts(shard.spec.vocab_size), outputs))
    outcome: Outcome = "served" if largest <= comparison.TOLERANCE else "wrong"
    if isinstance(shard.model, TransformersModel):
        return Result(outcome, shard.model.way, largest, shard.model.unpageable_because)
    return Result(outcome, "native", largest)
