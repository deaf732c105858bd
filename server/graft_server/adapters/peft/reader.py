"""Matches an adapter's modules to the model. Each is applied or harmless, or the adapter is refused."""

import re
from pathlib import Path

from graft_common.errors import RefusalError
from graft_server.adapters.changes import AdapterChanges, BaseModel, MatrixChange
from graft_server.adapters.peft.config import LoraConfig, parse_config, read_config_file
from graft_server.adapters.peft.conversion import as_peft
from graft_server.adapters.peft.shapes import Shapes, matrix_change, require_shapes, stacked_change
from graft_server.adapters.peft.tables import read_tables
from graft_server.adapters.peft.task import adapter_task, has_root, take_classifier
from graft_server.adapters.peft.tensors import Module, by_module, read_tensors
from graft_server.adapters.peft.tower import flattened, image_refusal, take_tower_parameters
from graft_server.weights.layout import ModelLayout


def read_adapter(folder: Path, base: BaseModel) -> tuple[LoraConfig, AdapterChanges]:
    names, layout = base.spec.names, base.layout
    stated, tensors = as_peft(read_config_file(folder), read_tensors(folder), base.spec)
    config = parse_config(stated, names.default_targets)
    tower_parameters = take_tower_parameters(tensors, layout.tower)
    modules = by_module(tensors) if tensors or not tower_parameters else {}
    task = adapter_task(modules, config, base.spec)
    keeps_lm_head = task == "generate" or (task == "embed" and has_root(modules, base.spec))
    head = base.spec.classifier(task)
    classifier = take_classifier(modules, head, config, base.spec) if head else {}
    refusal = image_refusal(modules, layout)
    modules = {name: each for name, each in modules.items() if _is_used(name, base)}
    if not (modules or classifier or tower_parameters):
        raise RefusalError("None of the adapter's tensors affects this model's output.")

    changes = read_tables(modules, config, base, with_head=keeps_lm_head)
    changes.task = None if task == base.spec.task else task
    changes.keeps_lm_head, changes.classifier = keeps_lm_head, classifier
    changes.tower_parameters, changes.image_refusal = tower_parameters, refusal
    if base.spec.per_layer_input_size and changes.vocab_size > base.spec.per_layer_vocab_size:
        raise RefusalError(
            "The adapter adds tokens, for which this model's embed_tokens_per_layer has no rows. "
            "Merge it into the model, and serve that."
        )
    for name, module in modules.items():
        if name in layout.norms:
            shape = layout.norms[name].shape
            require_shapes(
                name,
                module,
                {},
                {"weight": shape, "bias": shape} if base.spec.norm_bias else {"weight": shape},
            )
            changes.norms[name] = module
        elif name not in names.in_body(names.embedding) and not (layout.head and name == names.head):
            parameter, change = _read_matrix(name, module, config, layout)
            changes.matrices[parameter] = change
    _refuse_zero_scale(changes, config)
    _refuse_fixed_modules(changes, config, base)
    changes.invocation_tokens = _invocation(config, changes, base)
    if changes.invocation_tokens and changes.changes_tower(base):
        changes.image_refusal = (
            "Activated LoRA on the vision tower takes no images. Train it on the decoder alone."
        )
    changes.warnings = _check_complete(changes, config, layout) + _remarks(config, base)
    changes.warnings += [changes.image_refusal] * bool(changes.image_refusal)
    return config, changes


def _is_used(module: str, base: BaseModel) -> bool:
    """What text has no use for is laid out all the same if the model takes images."""
    weight, layout = f"{module}.weight", base.layout
    is_for_images = base.spec.vision and (weight in layout.placements or module in layout.norms)
    return bool(is_for_images) or not re.search(base.spec.names.unused, weight)


def _read_matrix(
    name: str, module: Module, config: LoraConfig, layout: ModelLayout
) -> tuple[str, MatrixChange]:
    placements = layout.placements.get(f"{name}.weight")
    if placements and placements[0].weight_name.expert is None:
        shape = placements[0].weight_name.shape
        if "weight" in module and placements[0].weight_name.transposed:
            module = module | {"weight": module["weight"].transpose(0, -1)}
        if placements[0].weight_name.convolution_shape:
            module = flattened(module)
        replaceable: Shapes = (
            {"weight": shape, "bias": shape[:1]} if placements[0].projection.biased else {"weight": shape}
        )
        return f"{name}.weight", matrix_change(name, module, shape, replaceable, config)

    # PEFT wraps a module once for each targeted parameter, and leaves their names out of its keys.
    experts, depth = re.subn(r"\.base_layer", "", name)
    outermost_first = [f"{experts}.{stack}" for stack in ("down_proj", "gate_up_proj", "up_proj")]
    stacks = [
        each for each in outermost_first if each in layout.placements and config.targets_parameter(each)
    ]
    if depth >= len(stacks):
        raise RefusalError(
            f"The adapter has weights for {name}, which is no targeted projection of this model. "
            "Check that it was trained on this model, and changes only projections, norms and token tables."
        )
    stack = stacks[depth]
    return stack, stacked_change(stack, module, layout.placements[stack][0].weight_name, config)


def _refuse_zero_scale(changes: AdapterChanges, config: LoraConfig) -> None:
    """No gradient reaches B at a scale of zero, so a trained B was trained at another."""
    loras = [
        *changes.matrices.values(),
        *changes.classifier.values(),
        changes.embedding.lora,
        changes.head.lora,
    ]
    loras_with_b = [each for each in loras if each and "b" in each.tensors]
    if not any(each.scale == 0 and each.tensors["b"].any() for each in loras_with_b):
        return
    # An alpha_pattern may turn some modules off on purpose.
    if config.alpha == 0 or not any(each.scale for each in loras_with_b):
        raise RefusalError(
            f"{'alpha_pattern' if config.alpha else 'lora_alpha'} is 0 in adapter_config.json, which would "
            "cancel the trained weights. Set it to the value of the training."
        )


def _refuse_fixed_modules(changes: AdapterChanges, config: LoraConfig, base: BaseModel) -> None:
    layout, names = base.layout, base.spec.names
    tables = [(names.embedding, layout.embedding, changes.embedding), (names.head, layout.head, changes.head)]
    refused = [
        name for name, table, change in tables if change and table and table.module_id in layout.fixed_modules
    ]
    for parameter, change in changes.matrices.items():
        module_id = layout.placements[parameter][0].projection.module_id
        changes_weight = change.tensors.keys() & {"weight", "bias"} or config.targets_parameter(parameter)
        if module_id in layout.fixed_modules or (changes_weight and module_id in layout.fixed_weights):
            refused.append(parameter.removesuffix(".weight"))
    if refused:
        raise RefusalError(
            f"The adapter changes {refused[0]}, which this model's code uses in a way that an adapter for "
            "each request cannot follow. Train it without that module, or merge it into the model."
        )


def _invocation(config: LoraConfig, changes: AdapterChanges, base: BaseModel) -> list[int]:
    if not config.invocation_tokens:
        return []
    if base.spec.task != "generate" or changes.task or changes.embedding or not changes.is_plain_lora(base):
        raise RefusalError(
            "Activated LoRA is served only as plain LoRA on the projections of a decoder that generates."
        )
    if any(each.slice.absorbed for name in changes.matrices for each in base.layout.placements[name]):
        raise RefusalError(
            "Activated LoRA on kv_b_proj is not served, since the cache holds that projection's input. "
            "Train it without."
        )
    if not base.layout.serves_alora:
        raise RefusalError(
            "Activated LoRA (alora_invocation_tokens) is not served on this model, whose code passes earlier "
            "tokens through its projections again. Train a plain LoRA."
        )
    if not all(0 <= token < base.spec.vocab_size for token in config.invocation_tokens):
        raise RefusalError(
            "alora_invocation_tokens lie outside this model's vocabulary. Check the base model."
        )
    return config.invocation_tokens


def _check_complete(changes: AdapterChanges, config: LoraConfig, layout: ModelLayout) -> list[str]:
    """PEFT leaves a target without weights as it was initialised, which is usually as no update."""
    changed = [place for parameter in changes.matrices for place in layout.places(parameter)]
    covered = set(changed)
    if len(covered) < len(changed):
        raise RefusalError("The file adapts a projection under two names. Save one adapter at a time.")
    saved_norms = {layout.norms[name] for name in changes.norms}
    unsaved = [name for name, place in layout.norms.items() if place not in saved_norms]
    untouched = [
        parameter
        for parameter, (first, *_) in layout.placements.items()
        if (first.projection.module_id, first.position) not in covered and first.projection is not layout.head
    ]
    # An adapter that was trained on the text model alone may have targets that match the tower's too.
    spares_tower = not any(map(layout.is_in_tower, changes.matrices))
    missing: list[str] = []
    for parameter in untouched:
        unsaved.append(module := parameter.removesuffix(".weight"))
        # One is enough, and thousands of experts would use up the time that patterns may take.
        if missing or (spares_tower and layout.is_in_tower(parameter)):
            continue
        named = config.target_modules not in ("all-linear", ".*") and config.targets_module(module)
        if named or config.targets_parameter(parameter):
            missing.append(module)
    for module in filter(config.saves, unsaved):
        raise RefusalError(f"modules_to_save names {module}, but the file lacks its weights. Save it again.")
    if missing and config.starts_random:
        raise RefusalError(
            f"The config targets {missing[0]}, but the file has no weights for it. Save it again."
        )
    return [f"The config targets {missing[0]}, which has no weights and stays as it is."] if missing else []


def _remarks(config: LoraConfig, base: BaseModel) -> list[str]:
    remarks = []
    if config.base_model and Path(config.base_model).name != Path(base.id).name:
        remarks.append(f"It was trained on {config.base_model}, and is served on {base.id}.")
    if config.unknown_fields:
        remarks.append(f"Like PEFT, Graft ignores these config fields: {', '.join(config.unknown_fields)}.")
    return remarks
