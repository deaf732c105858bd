"""Reads what an adapter does to the embedding and the head, which a model may tie together."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.adapters.changes import AdapterChanges, BaseModel, MatrixChange, TableChange
from graft_server.adapters.peft.config import LoraConfig
from graft_server.adapters.peft.shapes import Shapes, matrix_change, require_shapes
from graft_server.adapters.peft.tensors import Module

# Rows that are compared with the base's at once.
CHUNK_ROWS = 4096


@dataclass(frozen=True)
class Side:
    name: str
    module: Module
    is_head: bool


def read_tables(
    modules: dict[str, Module], config: LoraConfig, base: BaseModel, with_head: bool
) -> AdapterChanges:
    names = base.spec.names
    aliases = names.in_body(names.embedding)
    name = next((each for each in aliases if each in modules), aliases[0])
    sides = [Side(name, modules.get(name, {}), is_head=False)]
    if with_head := with_head and bool(base.layout.head):
        sides.append(Side(names.head, modules.get(names.head, {}), is_head=True))

    weights = [_saved_weight(side, sides, config, base) for side in sides]
    # The rows that each table has beyond the vocabulary.
    extras = [0 if side.is_head else base.spec.input_only_tokens for side in sides]
    sizes = [
        base.spec.vocab_size if weight is None else len(weight) - extra
        for weight, extra in zip(weights, extras, strict=True)
    ]
    if sizes[0] != sizes[-1]:
        raise RefusalError(
            f"The adapter's embedding has {sizes[0]} tokens and its head {sizes[-1]}. "
            "Both must be saved: list any that LoRA does not target in modules_to_save."
        )
    tables = [
        TableChange(
            _changed_rows(weight, side, base) | _trained_tokens(side, sides, sizes[0] + extra, config, base),
            _lora(side, sizes[0] + extra, config, base),
            _saved_bias(side, sizes[0], base),
        )
        for side, weight, extra in zip(sides, weights, extras, strict=True)
    ]
    changes = AdapterChanges(sizes[0], embedding=tables[0], head=tables[1] if with_head else TableChange())
    if with_head and _ties_lora(config, base) and (lora := changes.embedding.lora):
        if "magnitude" in lora.tensors:
            raise RefusalError(
                "DoRA on a tied embedding with ensure_weight_tying is not served. Train it without."
            )
        changes.head.lora = MatrixChange({"a": lora.tensors["b"].T, "b": lora.tensors["a"].T}, lora.scale)
    return changes


def _ties_lora(config: LoraConfig, base: BaseModel) -> bool:
    """PEFT tries a pattern of targets against the two bare names only."""
    bare_names = (base.spec.names.embedding, base.spec.names.head)
    is_pattern = isinstance(config.target_modules, str)
    return (
        base.spec.tie_word_embeddings
        and config.keeps_tying
        and (not is_pattern or any(map(config.targets_module, bare_names)))
    )


def _saved_weight(side: Side, sides: list[Side], config: LoraConfig, base: BaseModel) -> Tensor | None:
    """A module in modules_to_save is a copy of its own. Any other overwrites the base's, on both sides."""
    sharing = [side]
    if base.spec.tie_word_embeddings and (config.keeps_tying or not config.saves(side.name)):
        sharing = [each for each in sides if config.keeps_tying or not config.saves(each.name)]
    # If two copies differ, the head's is loaded last.
    weight = next((each.module["weight"] for each in reversed(sharing) if "weight" in each.module), None)
    if weight is not None:
        require_shapes(
            side.name, {"weight": weight}, {"weight": (*weight.shape[:1], base.spec.hidden_size)}, {}
        )
    elif config.saves(side.name):
        raise RefusalError(
            f"modules_to_save names {side.name}, but the file lacks its weights. Save it again."
        )
    return weight


def _saved_bias(side: Side, size: int, base: BaseModel) -> Tensor | None:
    saved: Module = {"bias": side.module["bias"]} if "bias" in side.module else {}
    shapes: Shapes = {"bias": (size,)} if side.is_head and base.spec.head_bias else {}
    require_shapes(side.name, saved, shapes if size > base.spec.vocab_size else {}, shapes)
    return saved.get("bias")


def _changed_rows(weight: Tensor | None, side: Side, base: BaseModel) -> dict[int, Tensor]:
    """Trainers save whole tables, of which often only the added rows differ from the base's."""
    if weight is None:
        return {}
    original = base.table(side.is_head)[: len(weight)]
    chunks = zip(
        torch.split(weight[: len(original)], CHUNK_ROWS), torch.split(original, CHUNK_ROWS), strict=True
    )
    differs = torch.cat([(saved != own).any(dim=1) for saved, own in chunks])
    return {
        token: weight[token]
        for token in (*differs.nonzero().flatten().tolist(), *range(len(original), len(weight)))
    }


def _trained_tokens(
    side: Side, sides: list[Side], size: int, config: LoraConfig, base: BaseModel
) -> dict[int, Tensor]:
    """Despite its name, `trainable_tokens_delta` holds whole rows. A tied head follows the embedding."""
    embedding = sides[0]
    ids, embedding_ids = (config.token_ids(each.name, not each.is_head) for each in (side, embedding))
    if base.spec.tie_word_embeddings and embedding_ids and ids in ([], embedding_ids):
        side, ids = embedding, embedding_ids
    saved: Module = {"tokens": side.module["tokens"]} if "tokens" in side.module else {}
    require_shapes(side.name, saved, {"tokens": (len(ids), base.spec.hidden_size)} if ids else {}, {})
    if not all(0 <= token < size for token in ids):
        raise RefusalError(
            f"trainable_token_indices go past the vocabulary of {size} tokens. If tokens were added, "
            "save the adapter with save_pretrained(save_embedding_layers=True)."
        )
    return dict(zip(ids, saved.get("tokens", ()), strict=True))


def _lora(side: Side, size: int, config: LoraConfig, base: BaseModel) -> MatrixChange | None:
    module: Module = {
        role: each for role, each in side.module.items() if role not in ("weight", "bias", "tokens")
    }
    if not module:
        return None
    hidden = base.spec.hidden_size
    if side.is_head:
        return matrix_change(side.name, module, (size, hidden), {}, config, _ties_lora(config, base))
    tied_in = _ties_lora(config, base)
    return matrix_change(side.name, module, (hidden, size), {}, replace(config, lora_bias=False), tied_in)
