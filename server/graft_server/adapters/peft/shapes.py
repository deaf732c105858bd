"""Checks a module's tensors against the base model and the config."""

from graft_common.errors import RefusalError
from graft_server.adapters.changes import MatrixChange
from graft_server.adapters.peft.config import LoraConfig
from graft_server.adapters.peft.tensors import Module, Role
from graft_server.weights.layout import WeightName

Shapes = dict[Role, tuple[int, ...]]

KEY_NAMES: dict[Role, str] = {
    "a": "lora_A",
    "b": "lora_B",
    "b_bias": "lora_B.bias",
    "magnitude": "lora_magnitude_vector",
    "tokens": "trainable_tokens_delta",
    "weight": "weight",
    "bias": "bias",
}


def require_shapes(name: str, module: Module, required: Shapes, optional: Shapes) -> None:
    shapes = required | optional
    for role, tensor in module.items():
        if role not in shapes:
            raise RefusalError(
                f"{name} has a {KEY_NAMES[role]}, which neither the model nor the config accounts for."
            )
        if tensor.shape != shapes[role]:
            raise RefusalError(
                f"The {KEY_NAMES[role]} of {name} has shape {list(tensor.shape)}, but this model and the "
                f"config's rank need {list(shapes[role])}. Check that the adapter was trained on this model."
            )
    for role in sorted(required.keys() - module.keys()):
        raise RefusalError(f"{name} lacks its {KEY_NAMES[role]}, which the config calls for. Save it again.")


def matrix_change(
    name: str,
    module: Module,
    shape: tuple[int, ...],
    replaceable: Shapes,
    config: LoraConfig,
    targeted: bool = False,
) -> MatrixChange:
    """For a plain [outputs, inputs] module. `targeted` vouches for one that the config does not name."""
    if not module.keys() - replaceable.keys():
        require_shapes(name, module, {}, replaceable)
        return MatrixChange(module, 1)
    by_parameter = config.targets_parameter(f"{name}.weight")
    if "a" in module and not (targeted or by_parameter or config.targets_module(name)):
        raise RefusalError(
            f"The file has LoRA weights for {name}, but adapter_config.json does not target it. "
            "Use the config that the adapter was saved with."
        )
    outputs, inputs = shape
    rank, scale = config.rank_and_scale(f"{name}.weight" if by_parameter else name)
    required: Shapes = {"a": (rank, inputs), "b": (outputs, rank)}
    required |= {"magnitude": (outputs,)} if config.dora else {}
    required |= {"b_bias": (outputs,)} if config.lora_bias else {}
    require_shapes(name, module, required, replaceable)
    return MatrixChange(module, scale)


def stacked_change(parameter: str, module: Module, stack: WeightName, config: LoraConfig) -> MatrixChange:
    """For a parameter that stacks all experts, and whose A and B do too."""
    if config.peft_version.startswith(("0.17.", "0.18.")) and not stack.transposed:
        raise RefusalError(
            f"PEFT {config.peft_version} saved stacked experts with inputs and outputs exchanged. "
            "Merge the adapter with that version, or train it with a later one."
        )
    experts, outputs, inputs = stack.shape
    rank, scale = config.rank_and_scale(parameter)
    require_shapes(parameter, module, {"a": (experts * rank, inputs), "b": (outputs, experts * rank)}, {})
    if config.b_grouped_by_expert:
        b = module["b"].reshape(outputs, experts, rank).permute(1, 0, 2)
    else:
        b = module["b"].reshape(outputs, rank, experts).permute(2, 0, 1)
    return MatrixChange({"a": module["a"].reshape(experts, rank, inputs), "b": b.contiguous()}, scale)
