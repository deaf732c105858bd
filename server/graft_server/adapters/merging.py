"""Several adapters as one: their exact weighted sum, or pruned as PEFT's `add_weighted_adapter` does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.adapters.changes import AdapterChanges, BaseModel, MatrixChange
from graft_server.adapters.medusa import is_medusa_alone
from graft_server.adapters.peft.reader import read_adapter

STRATEGIES = ("linear", "ties", "dare_linear", "dare_ties")
SIGN_METHODS = ("total", "frequency")
EMBEDDING, HEAD, CLASSIFIER = "embedding", "head", "classifier "


@dataclass(frozen=True)
class Merge:
    """The protocol's `Merge` documents the fields."""

    folders: Sequence[Path]
    weights: Sequence[float]
    strategy: str = "linear"
    density: float = 1
    majority_sign_method: str = "total"


def read_merge(merge: Merge, base: BaseModel) -> AdapterChanges:
    if merge.strategy not in STRATEGIES or merge.majority_sign_method not in SIGN_METHODS:
        raise RefusalError(
            f"A merge's strategy is one of {STRATEGIES}, and its sign method of {SIGN_METHODS}."
        )
    if merge.strategy != "linear" and not merge.density > 0:
        raise RefusalError(f"{merge.strategy} with a density of 0 keeps nothing. Give a density in (0, 1].")
    merged = AdapterChanges(base.spec.vocab_size)
    terms: dict[str, list[MatrixChange]] = {}
    # Trainers name one parameter in several ways. The first name stands for all.
    first_names: dict[tuple[object, ...], str] = {}
    for number, (folder, weight) in enumerate(zip(merge.folders, merge.weights, strict=True), 1):
        changes = _read_plain(folder, base, f"Adapter {number} of the merge")
        if number == 1:
            merged.task, merged.keeps_lm_head = changes.task, changes.keeps_lm_head
        elif (changes.task, changes.keeps_lm_head) != (merged.task, merged.keeps_lm_head):
            raise RefusalError(
                f"Adapter {number} of the merge has another task than the first. Serve it alone."
            )
        merged.warnings += changes.warnings
        merged.image_refusal = merged.image_refusal or changes.image_refusal
        matrices = {
            first_names.setdefault(_identity(name, base), name): each
            for name, each in changes.matrices.items()
        }
        for name, each in (
            *matrices.items(),
            *((CLASSIFIER + part, each) for part, each in changes.classifier.items()),
            (EMBEDDING, changes.embedding.lora),
            (HEAD, changes.head.lora),
        ):
            if each:
                terms.setdefault(name, []).append(MatrixChange(each.tensors, each.scale * weight))

    # As in PEFT, one adapter alone is only weighted.
    is_sum = merge.strategy == "linear" or len(merge.folders) == 1
    places = [place for name in first_names.values() for place in base.layout.places(name)]
    if not is_sum and len(set(places)) < len(places):
        raise RefusalError(
            f"{merge.strategy} cannot merge experts that one adapter stacks and another holds apart. "
            "Use linear."
        )
    combined = {name: _sum(each) if is_sum else _pruned(name, each, merge) for name, each in terms.items()}
    merged.embedding.lora, merged.head.lora = combined.pop(EMBEDDING, None), combined.pop(HEAD, None)
    for name in [name for name in combined if name.startswith(CLASSIFIER)]:
        merged.classifier[name.removeprefix(CLASSIFIER)] = combined.pop(name)
    merged.matrices = combined
    return merged


def _identity(parameter: str, base: BaseModel) -> tuple[object, ...]:
    return base.layout.placements[parameter][0].weight_name.shape, *base.layout.places(parameter)


def _read_plain(folder: Path, base: BaseModel, which: str) -> AdapterChanges:
    if is_medusa_alone(folder):
        raise RefusalError(f"{which} is Medusa heads alone, which have no update to merge. Leave it out.")
    try:
        _, changes = read_adapter(folder, base)
    except RefusalError as error:
        raise RefusalError(f"{which}: {error}") from error
    if changes.invocation_tokens or not changes.is_plain_lora(base):
        raise RefusalError(
            f"{which} is more than plain LoRA (DoRA, biases, saved modules or tokens, activation), "
            "so no merge is defined for it. Serve it alone."
        )
    return changes


def _sum(terms: list[MatrixChange]) -> MatrixChange:
    a = torch.cat([each.tensors["a"] for each in terms], dim=-2)
    b = torch.cat([each.tensors["b"].float() * each.scale for each in terms], dim=-1)
    return MatrixChange({"a": a, "b": b}, 1)


def _pruned(name: str, terms: list[MatrixChange], merge: Merge) -> MatrixChange:
    """A and B are merged apart, each with the root of its weight. A takes the sign."""
    if len({each.tensors["a"].shape for each in terms}) > 1:
        raise RefusalError(f"{merge.strategy} needs equal ranks, and they differ at {name}. Use linear.")
    # Seeded by the name, so that every rank and every restart drops the same entries.
    seed = int.from_bytes(blake2b(name.encode(), digest_size=4).digest())
    generator = torch.Generator().manual_seed(seed)
    roots = [math.sqrt(abs(each.scale)) for each in terms]
    signed = [math.copysign(root, each.scale) for root, each in zip(roots, terms, strict=True)]
    a = _combine([each.tensors["a"] for each in terms], signed, merge, generator)
    b = _combine([each.tensors["b"] for each in terms], roots, merge, generator)
    return MatrixChange({"a": a, "b": b}, 1)


def _combine(tensors: list[Tensor], weights: list[float], merge: Merge, generator: torch.Generator) -> Tensor:
    entries = torch.stack([each.float().flatten() for each in tensors])
    if merge.density < 1 and merge.strategy == "ties":
        kept = entries.abs().topk(int(merge.density * entries.shape[1])).indices
        entries = torch.zeros_like(entries).scatter(1, kept, entries.gather(1, kept))
    elif merge.density < 1:
        entries = entries * (torch.rand(entries.shape, generator=generator) < merge.density) / merge.density
    weighted = entries * torch.tensor(weights)[:, None]
    if merge.strategy == "dare_linear":
        return weighted.sum(0).view(tensors[0].shape)
    votes = (entries if merge.majority_sign_method == "total" else entries.sign()).sum(0)
    agrees = entries.sign() == torch.where(votes >= 0, 1, -1)
    return ((weighted * agrees).sum(0) / agrees.sum(0).clamp(min=1)).view(tensors[0].shape)
