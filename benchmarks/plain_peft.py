"""transformers with PEFT and no server, in full batches, for comparison."""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import typer
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.serving import Workloads, save
from benchmarks.workloads import MODEL, NAMED, write_adapters
from graft_tools.bench.workloads import WORKLOADS, Workload


def seconds(model: torch.nn.Module, workload: Workload) -> float:
    start = time.perf_counter()
    for first in range(0, workload.requests, workload.clients):
        prompts = torch.randint(1000, 20_000, (workload.clients, workload.prompt_tokens))
        options: dict[str, object] = {
            "attention_mask": torch.ones_like(prompts),
            "min_new_tokens": workload.new_tokens,
            "max_new_tokens": workload.new_tokens,
            "do_sample": False,
        }
        if workload.adapters:
            options["adapter_names"] = [str((first + row) % workload.adapters) for row in range(len(prompts))]
        model.generate(prompts, **options)  # type: ignore[operator]
    return time.perf_counter() - start


def load(model_id: str, dtype: str, adapters: list[Path]) -> torch.nn.Module:
    base: torch.nn.Module = AutoModelForCausalLM.from_pretrained(model_id, dtype=dtype)
    if not adapters:
        return base
    # Left alone, PEFT would widen the adapters to float32, which is slower.
    model = PeftModel.from_pretrained(base, adapters[0], adapters[0].name, autocast_adapter_dtype=False)
    for each in adapters[1:]:
        model.load_adapter(each, each.name, autocast_adapter_dtype=False)
    return model.eval()


def main(
    file: Path, model_id: str = MODEL, dtype: str = "bfloat16", workloads: Workloads = None, runs: int = 3
) -> None:
    chosen, rates = {name: NAMED[name] for name in workloads or WORKLOADS}, {}
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(model_id, Path(folder), max(1, *(w.adapters for w in chosen.values())))
        for name, workload in chosen.items():
            model = load(model_id, dtype, adapters[: workload.adapters])
            seconds(model, replace(workload, prompt_tokens=4, new_tokens=2))
            median = statistics.median(seconds(model, workload) for _ in range(runs))
            rates[name] = round(workload.requests * workload.counted_tokens / median, 1)
    save({"workloads": rates}, model_id, file)


if __name__ == "__main__":
    typer.run(main)
