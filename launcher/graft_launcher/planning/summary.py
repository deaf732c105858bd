"""What the operator reads when the server has started."""

from collections.abc import Sequence
from itertools import pairwise

from graft_common.sizes import format_bytes
from graft_launcher.config.flags.adapters import AdapterFlags
from graft_launcher.config.flags.server import ServerFlags
from graft_launcher.config.flags.telemetry import TelemetryFlags
from graft_launcher.config.network import collector_url
from graft_launcher.planning.plan import ServingPlan, counted, weight_types
from graft_proto.shard_pb2 import Description, ShardState
from graft_store.models.sources import ModelFiles


def summary_lines(
    model: ModelFiles, description: Description, plan: ServingPlan, states: Sequence[ShardState]
) -> list[str]:
    loaded = states[0]
    commit = f" at {model.commit[:8]}" if model.commit else ""
    threads = f", {counted(loaded.threads, 'thread')} each" if description.device_type == "cpu" else ""
    memory = [f"weights {format_bytes(sum(state.weight_bytes for state in states))}"]
    if kv_bytes := sum(state.kv_bytes for state in states):
        memory.append(f"KV cache {format_bytes(kv_bytes)} ({plan.kv_blocks * loaded.block_size:,} tokens)")
    if slots := loaded.plan.state_slots:
        # Slots that cannot be copied hold transformers' own caches, which grow with their requests.
        state_bytes = format_bytes(slots * description.state_bytes) if loaded.copies_states else "as needed"
        memory.append(f"state {state_bytes} ({counted(slots, 'slot')})")
    memory.append(f"adapters up to {format_bytes(plan.adapter_bytes_per_rank * len(states))}")
    if plan.host_adapter_bytes_per_rank:
        memory.append(f"and {format_bytes(plan.host_adapter_bytes_per_rank * len(states))} more on the host")
    size = f"{description.parameters / 1e6:,.1f}M parameters"
    family = description.model_type + " on transformers" * (loaded.plan.model_impl == "transformers")
    types = weight_types(description, loaded.plan.dtype)
    shards = counted(len(states), "shard")
    limits = plan.limits
    rows = {
        "Model": f"{model.id}{commit} ({family}, {size}, {types})",
        "Kernels": f"{loaded.plan.kernels} on {description.device_name}, {shards}{threads}",
        "Memory": ", ".join(memory),
        "Tokens": f"{limits.input:,} per prompt, {limits.total:,} per request, {limits.step:,} per step",
    }
    if len(plan.layer_bounds) > 2:
        spans = (f"{first}-{end - 1}" for first, end in pairwise(plan.layer_bounds))
        rows["Stages"] = f"layers {', '.join(spans)}, on {counted(len(plan.head_bounds) - 1, 'shard')} each"
    return _aligned(rows)


def address_lines(
    server: ServerFlags, adapters: AdapterFlags, telemetry: TelemetryFlags, address: str
) -> list[str]:
    callers = f"on: callers need {_one_of(server.api_key)}" if server.api_key else "off: anyone may call"
    if server.tenants:
        callers = "on: callers need a tenant's key" + " or an API key" * bool(server.api_key)
    operators = f"need {_one_of(adapters.admin_key)}" if adapters.admin_key else "are closed"
    if adapters.open_admin:
        operators = "are open to every caller"
    rows = {
        "Keys": f"{callers}; the admin routes {operators}",
        "Pages": f"http://{address}/playground, /docs and /metrics",
    }
    if collector := collector_url(telemetry):
        rows["Traces"] = f"to {collector}"
    return _aligned(rows)


def _one_of(keys: Sequence[str]) -> str:
    return "a key" if len(keys) == 1 else f"one of {len(keys)} keys"


def _aligned(rows: dict[str, str]) -> list[str]:
    return [f"{label:<9}{text}" for label, text in rows.items()]
