"""Where LoRAX's answers for an adapter were not PEFT's, and so will change with a move to Graft."""

import re
from pathlib import Path

from graft_server.adapters.changes import AdapterChanges, BaseModel
from graft_server.adapters.peft.config import LoraConfig
from graft_tools.check.description import (
    biased_modules,
    low_rank_changes,
    rank_of,
    replaced_modules,
    short_names,
)

PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def lorax_differences(
    folder: Path, config: LoraConfig, changes: AdapterChanges, base: BaseModel, own_text: list[str]
) -> list[str]:
    if not any((folder / name).exists() for name in PEFT_WEIGHTS):
        return ["LoRAX read PEFT's files only."]
    adapted = low_rank_changes(changes)
    ranks = {rank_of(change) for change in adapted.values()}
    _, plain_scale = config.rank_and_scale("")
    has_rows = bool(changes.embedding.rows or changes.head.rows)
    ignored = {
        "DoRA's magnitudes": config.dora,
        "rank_pattern": config.rank_pattern and ranks != {config.rank},
        "alpha_pattern": config.alpha_pattern and any(each.scale != plain_scale for each in adapted.values()),
        "modules_to_save": replaced_modules(changes) or (config.modules_to_save and has_rows),
        "saved or trained token rows": has_rows and not config.modules_to_save,
        "LoRA on the embedding": changes.embedding.lora,
        "trained biases": biased_modules(changes),
        "an adapter's classifier": changes.classifier,
        "alora_invocation_tokens": changes.invocation_tokens,
        **{f"an adapter's own {part}": True for part in own_text},
    }
    reasons = [f"LoRAX ignored {what}." for what in ignored if ignored[what]]
    if partial := _in_some_layers_only(changes, base):
        reasons.append(
            f"LoRAX dropped {short_names(partial)} from all layers, since some lack weights for it."
        )
    if padded := sorted(rank for rank in ranks if rank != 8 and rank % 16):
        reasons.append(f"LoRAX padded rank {padded[0]}, and scaled the update by the padded rank.")
    if config.rank_stabilized:
        reasons.append("With --merge-adapter-weights only, LoRAX ignored use_rslora.")
    return reasons


def _in_some_layers_only(changes: AdapterChanges, base: BaseModel) -> set[str]:
    def in_any_layer(parameter: str) -> str:
        return re.sub(r"\.\d+\.", ".*.", parameter, count=1)

    adapted = low_rank_changes(changes)
    targets = set(map(in_any_layer, adapted))
    return {name for name in base.layout.placements if name not in adapted and in_any_layer(name) in targets}
