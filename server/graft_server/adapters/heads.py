"""The tasks that an adapter serves, where they are not the base model's."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from graft_common.errors import RefusalError
from graft_common.files import read_object
from graft_server.adapters.changes import AdapterChanges, BaseModel, MatrixChange
from graft_server.adapters.sharding.projections import dora_gain, with_lora
from graft_server.pooling.classifier import new_classifier, read_part
from graft_server.pooling.classifier_config import read_classifier_config
from graft_server.pooling.config import MODULES, PoolingConfig
from graft_server.pooling.heads import embedding_heads, module_heads, with_score_activation
from graft_server.pooling.pooler import Heads, Pooler
from graft_server.spec.classifiers import ClassifierConfig, ClassifierPart, ClassifierSpec


def adapter_heads(
    changes: AdapterChanges, pooling: PoolingConfig | None, folder: Path, base: BaseModel
) -> Heads | None:
    """`pooling` is from the adapter's own files. None stands for the base model's heads."""
    spec, task = base.spec, changes.task or base.spec.task
    if pooling and changes.invocation_tokens:
        raise RefusalError(f"Activated LoRA is served for generation only. Remove its {MODULES}.")
    if (
        pooling
        and pooling.transformer_task == "embed"
        and spec.sequence_classifier
        and not changes.classifier
    ):
        return module_heads(spec, pooling, folder)
    if pooling and (pooling.transformer_task != task or task == "embed"):
        raise RefusalError(
            f"Its {MODULES} needs a model for the task {pooling.transformer_task}, which neither this model "
            "nor the adapter's weights provide. Serve it on the model that it was trained on."
        )
    if pooling and task == "generate":
        return module_heads(spec, pooling, folder)
    if (head := spec.classifier(task)) and (changes.classifier or pooling):
        return Heads(False, {task: _classifier(head, changes, pooling, folder, base)})
    if changes.task == "embed":
        return replace(embedding_heads(spec), generates=spec.task == "generate" and changes.keeps_lm_head)
    return None


def _classifier(
    head: ClassifierSpec,
    changes: AdapterChanges,
    pooling: PoolingConfig | None,
    folder: Path,
    base: BaseModel,
) -> Pooler:
    spec, inherited = base.spec, base.spec.classifier_config
    output = changes.classifier.get("output")
    num_labels = (
        len(output.tensors["weight"]) if output and "weight" in output.tensors else len(inherited.labels)
    )
    if changes.task or num_labels != len(inherited.labels):
        inherited = ClassifierConfig(pad_token_id=inherited.pad_token_id)
    config = with_score_activation(
        read_classifier_config(read_object(folder / "config.json"), inherited), pooling
    )
    parts = head.parts(spec.hidden_size, num_labels)
    tensors = {name: _adapted(part, changes.classifier.get(name), base) for name, part in parts.items()}
    return new_classifier(head, tensors, config, spec.norm_epsilon)


def _adapted(part: ClassifierPart, change: MatrixChange | None, base: BaseModel) -> dict[str, Tensor]:
    """A head is small, so each adapter has its own, with the LoRA merged in."""
    change = change or MatrixChange({}, 1)
    own = change.tensors
    try:
        parameters = read_part(base.checkpoint, part, {str(role): each for role, each in own.items()})
    except RefusalError as error:
        raise RefusalError(
            f"The classifier needs {part.modules[0]}, which neither the adapter nor the model has in full, "
            "so PEFT would make it at random. Train the adapter with that module in modules_to_save."
        ) from error
    if "a" in own:
        parameters["weight"] = with_lora(parameters["weight"], own["a"], own["b"], change.scale)
    if "magnitude" in own:
        parameters["weight"] *= dora_gain(own["magnitude"], parameters["weight"])[:, None]
    if "b_bias" in own:
        parameters["bias"] = change.scale * own["b_bias"].float() + parameters.get("bias", 0)
    return parameters
