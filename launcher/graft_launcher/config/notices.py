"""What the operator is told about flags that are accepted and do less than they seem to."""

from graft_launcher.config.all_flags import Flags
from graft_launcher.config.flags.declaration import (
    changed_flags,
    declared_flags,
    flag_name,
    help_text,
)
from graft_launcher.config.flags.lorax import IgnoredFlags
from graft_launcher.config.flags.model import ModelFlags
from graft_launcher.config.flags.nodes import NodeFlags

# Beside those of the groups "Model" and "Across nodes".
READ_ON_EVERY_NODE = (
    "json_output",
    "otlp_endpoint",
    "env",
    "adapter_cache",
    "adapter_disk",
    "adapter_timeout_s",
    "quantize",
)
READ_ON_NODE_0 = ("kernels", "moe_kernel", "tokenizer_config_path")


def flag_notices(flags: Flags) -> list[str]:
    """A line for each flag that was given and does not do what it did in LoRAX, or what its name suggests."""
    notices = [
        f"{flag_name(field)} has no effect. {help_text(IgnoredFlags, field)}"
        for field in changed_flags(flags.ignored)
    ]
    adapters = flags.adapters
    if adapters.preloaded_adapter_source and not adapters.preloaded_adapter_ids:
        notices.append("--preloaded-adapter-source has no effect without --preloaded-adapter-ids.")
    if adapters.merge_adapter_weights:
        notices.append(
            "--merge-adapter-weights gives the merged model's outputs, but the adapter stays separate "
            "from the base weights."
        )
    return notices + _node_notices(flags)


def _node_notices(flags: Flags) -> list[str]:
    given = list(changed_flags(flags))
    if flags.nodes.nnodes == 1:
        unused = (field for field in given if field in ("master_addr", "master_port", "node_secret"))
        return [f"{flag_name(field)} has no effect. It is for --nnodes 2 or more." for field in unused]
    own = {*declared_flags(ModelFlags), *declared_flags(NodeFlags), *READ_ON_EVERY_NODE} - {*READ_ON_NODE_0}
    names = ", ".join(flag_name(field) for field in given if field not in own)
    return [f"Only node 0's values count for: {names}."] if flags.nodes.node_rank and names else []
