"""How often a request finds its adapter in memory, behind deploy/haproxy.cfg and behind round robin.

It runs deploy/compose.yaml, so GRAFT_IMAGE and HAPROXY_IMAGE choose the images. It counts, and times nothing.
"""

import random
import re
import sys
import tempfile
from pathlib import Path

import typer
from deploy.compose_project import DEPLOY, ComposeProject, compose_up
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.server import load_or_exit
from benchmarks.workloads import MODEL, write_adapters
from graft_tools.bench.apis import Target
from graft_tools.bench.workloads import Request

LOADS = "graft_adapter_loads_total"
NEW_TOKENS = 8


def write_tiny_model(folder: Path) -> None:
    """A model's size does not decide where a request goes."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    config = AutoConfig.from_pretrained(MODEL, hidden_size=32, num_hidden_layers=1, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def write_round_robin(file: Path) -> Path:
    config, changes = re.subn(r"balance hash .*", "balance roundrobin", (DEPLOY / "haproxy.cfg").read_text())
    if changes != 1:
        sys.exit("haproxy.cfg no longer has one 'balance hash' line to replace.")
    file.write_text(config)
    return file


def hit_rate(project: ComposeProject, adapters: list[int], clients: int) -> float:
    """The share of requests that caused no load. The first fifth only fills the replicas' memory."""
    target, loads = Target(project.url(), adapter_source="local"), []
    warm_up, counted = adapters[: len(adapters) // 5], adapters[len(adapters) // 5 :]
    for part in (warm_up, counted):
        requests = [Request("Once", NEW_TOKENS, f"adapters/{each}") for each in part]
        load_or_exit(target, requests, clients)
        loads.append(project.total(LOADS))
    return 1 - (loads[1] - loads[0]) / len(counted)


def main(count: int = 64, room: int = 32, requests: int = 750) -> None:
    """There are `count` adapters, and each of two replicas has `room` for so many."""
    generator = random.Random(0)
    uniform = generator.choices(range(count), k=requests)
    zipf = generator.choices(range(count), [1 / place for place in range(1, count + 1)], k=requests)
    loads = {"Uniform, 8 clients": (uniform, 8), "Zipf, 8": (zipf, 8), "Uniform, 64": (uniform, 64)}
    with tempfile.TemporaryDirectory() as name:
        data = Path(name)
        write_tiny_model(data / "model")
        write_adapters(str(data / "model"), data / "adapters", count)
        configs = {"By adapter": DEPLOY / "haproxy.cfg", "Round robin": write_round_robin(data / "turns.cfg")}
        settings = {"MAX_ACTIVE_ADAPTERS": room, "HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1}
        with compose_up("/data/model", data, settings) as project:
            print(f"| Routing | {' | '.join(loads)} |\n|-|{'-|' * len(loads)}")
            for routing, config in configs.items():
                project.environment["HAPROXY_CONFIG"] = str(config)
                project.run("up", "--detach", "--no-deps", "proxy")
                project.wait_for_replicas()
                rates = [f"{hit_rate(project, *load):.0%}" for load in loads.values()]
                print(f"| {routing} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
