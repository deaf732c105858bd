"""Finds what an adapter was trained for, and what it does to that task's classifier."""

from graft_common.errors import RefusalError
from graft_server.adapters.changes import MatrixChange
from graft_server.adapters.peft.config import LoraConfig
from graft_server.adapters.peft.shapes import Shapes, matrix_change, require_shapes
from graft_server.adapters.peft.tensors import Module
from graft_server.spec.classifiers import ClassifierSpec
from graft_server.spec.model import ModelSpec, TaskName

CLASSIFIER_MODULES = ("score", "classifier")


def adapter_task(modules: dict[str, Module], config: LoraConfig, spec: ModelSpec) -> TaskName:
    """The tensors decide where they can, since working adapters often state a wrong task_type."""
    heads = [name for name in modules if name.partition(".")[0] in CLASSIFIER_MODULES]
    if heads:
        for task in (config.task, spec.task):
            if task and spec.classifier(task):
                return task
        if config.task in ("classify", "token_classify"):
            raise RefusalError(
                f"The adapter has a classifier ({heads[0]}), which is not served on this model's code. "
                "docs/reference/models.md lists the families that take one."
            )
        raise RefusalError(
            f"The adapter has a classifier ({heads[0]}), but its config does not say of what. Set task_type "
            "to SEQ_CLS or TOKEN_CLS in adapter_config.json."
        )
    # One that was trained under the base's classifier still serves that.
    is_for_base = spec.classifier(spec.task) and has_root(modules, spec)
    return "embed" if config.task == "embed" and spec.sequence_classifier and not is_for_base else spec.task


def has_root(modules: dict[str, Module], spec: ModelSpec) -> bool:
    """Whether it was trained on a model with a head, whose body's modules have longer names."""
    return any(name.startswith(spec.names.roots[0]) for name in modules)


def take_classifier(
    modules: dict[str, Module], head: ClassifierSpec, config: LoraConfig, spec: ModelSpec
) -> dict[str, MatrixChange]:
    """Takes the head's modules out of `modules`. Only its weight's shape tells the number of labels."""
    saved = next((modules[name].get("weight") for name in head.output if name in modules), None)
    num_labels = len(saved) if saved is not None and saved.dim() else len(spec.classifier_config.labels)
    changes = {}
    for part_name, part in head.parts(spec.hidden_size, num_labels).items():
        name = next(filter(modules.__contains__, part.modules), None)
        module = modules.pop(name) if name else {}
        if "weight" not in module and config.saves(name or part.modules[0]):
            raise RefusalError(
                f"modules_to_save names {part.modules[0]}, but the file lacks its weights. Save it again."
            )
        if not name:
            continue
        replaceable: Shapes = (
            {"weight": part.shape, "bias": part.shape[:1]} if part.biased else {"weight": part.shape}
        )
        if part_name == "norm":
            require_shapes(name, module, {}, replaceable)
        changes[part_name] = matrix_change(name, module, part.shape, replaceable, config)
    return changes
