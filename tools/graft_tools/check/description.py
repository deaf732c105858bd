"""Says in a few phrases what an adapter changes."""

import re
from collections.abc import Iterable

from graft_server.adapters.changes import AdapterChanges, BaseModel, MatrixChange
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.adapters.peft.config import LoraConfig


def _layer_numbers(names: Iterable[str]) -> set[str]:
    return {found[1] for name in names if (found := re.search(r"\.(\d+)\.", name))}


def describe_changes(config: LoraConfig, changes: AdapterChanges, base: BaseModel) -> list[str]:
    phrases = []
    if adapted := low_rank_changes(changes):
        ranks = sorted(map(rank_of, adapted.values()))
        rank = f"{ranks[0]}" if ranks[0] == ranks[-1] else f"{ranks[0]} to {ranks[-1]}"
        kind = "DoRA" if config.dora else "rsLoRA" if config.rank_stabilized else "LoRA"
        in_tower = set(filter(base.layout.is_in_tower, base.layout.placements))
        layers = _layer_numbers(adapted.keys() - in_tower)
        all_layers = _layer_numbers(base.layout.placements.keys() - in_tower)
        places = [f"in {len(layers)} of {len(all_layers)} layers"] * bool(layers)
        places += ["in the vision tower or projector"] * bool(adapted.keys() & in_tower)
        where = f" {' and '.join(places)}" if places else ""
        phrases.append(f"{kind} of rank {rank} on {short_names(adapted)}{where}")
    if replaced := replaced_modules(changes):
        phrases.append(f"replaces {short_names(replaced)}")
    if changes.tower_parameters:
        modules = (name.removesuffix(".bias") for name in changes.tower_parameters)
        phrases.append(f"changes the vision tower's {short_names(modules)}")
    if biased := biased_modules(changes):
        phrases.append(f"biases of {short_names(biased)}")
    for name, table in (("embedding", changes.embedding), ("head", changes.head)):
        if table.rows:
            phrases.append(f"{len(table.rows):,} of the {name}'s rows")
    if changes.vocab_size != base.spec.vocab_size:
        phrases.append(f"a vocabulary of {changes.vocab_size:,} tokens, from {base.spec.vocab_size:,}")
    if changes.invocation_tokens:
        phrases.append("applies only from its invocation tokens on")
    return phrases


def describe_heads(adapter: LoadedAdapter) -> list[str]:
    phrases = []
    for task, pooler in adapter.heads.poolers.items() if adapter.heads else ():
        if task == "embed":
            phrases.append(f"embeds in {pooler.width:,} dimensions")
        elif pooler.classes:
            labels = "one score" if pooler.width == 1 else f"{pooler.width:,} labels"
            phrases.append(f"classifies {'texts' if pooler.modes else 'tokens'} with {labels}")
    if medusa := adapter.medusa:
        phrases.append(
            f"Medusa version {1 if medusa.outputs else 2}, which drafts {len(medusa.blocks)} ahead"
        )
    return phrases


def low_rank_changes(changes: AdapterChanges) -> dict[str, MatrixChange]:
    named = {**changes.matrices, "embedding": changes.embedding.lora, "head": changes.head.lora}
    return {name: change for name, change in named.items() if change and "a" in change.tensors}


def replaced_modules(changes: AdapterChanges) -> list[str]:
    return [name for name, change in changes.matrices.items() if "weight" in change.tensors] + [
        name for name, module in changes.norms.items() if "weight" in module
    ]


def biased_modules(changes: AdapterChanges) -> list[str]:
    modules = {
        name: change.tensors for name, change in (changes.matrices | low_rank_changes(changes)).items()
    }
    biased = [name for name, each in (modules | changes.norms).items() if each.keys() & {"bias", "b_bias"}]
    return biased + ["head"] * (changes.head.bias is not None)


def rank_of(change: MatrixChange) -> int:
    return change.tensors["a"].shape[-2]


def short_names(parameters: Iterable[str]) -> str:
    return ", ".join(sorted({name.removesuffix(".weight").rpartition(".")[2] for name in parameters}))
