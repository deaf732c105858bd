"""Draws the figures that `benchmarks.serving` saved: a line for each server's file in a folder."""

import json
import math
from pathlib import Path
from typing import Any

import matplotlib
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from benchmarks.workloads import MOST_ADAPTERS

Servers = dict[str, dict[str, Any]]


def draw(axes: Axes, servers: Servers, name: str, xs: list[float], ys: list[float]) -> None:
    place = list(servers).index(name)
    axes.plot(xs, ys, marker="osD^v"[place % 5], color=f"C{place}", label=name)
    axes.grid(True, alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def throughput(servers: Servers) -> Figure:
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    lines = {
        name: {0: each["workloads"].get("base"), MOST_ADAPTERS: each["workloads"].get("mixed")}
        | {int(count): rate for count, rate in each.get("adapters", {}).items()}
        for name, each in servers.items()
    }
    counts = sorted({count for line in lines.values() for count in line})
    for name, line in lines.items():
        # A count that was not measured breaks the line.
        draw(axes, servers, name, list(range(len(counts))), [line.get(each) or math.nan for each in counts])
    axes.set_xticks(range(len(counts)), [str(count or "none") for count in counts])
    axes.set(xlabel="Adapters that 16 clients ask for", ylabel="Output tokens a second", ylim=(0, None))
    figure.legend(loc="outside upper center", ncols=len(lines), frameon=False)
    return figure


def latency(servers: Servers) -> Figure:
    figure = Figure((7, 3.4), layout="constrained")
    labels = {"first_token_ms": "To the first token", "per_token_ms": "For each later token"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name, each in servers.items():
            if rates := each.get("rates"):
                draw(axes, servers, name, list(map(float, rates)), [times[key] for times in rates.values()])
        axes.set(xlabel="Requests a second", ylabel=f"{label}, median ms", yscale="log", xlim=(0, None))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(ScalarFormatter())
        axes.yaxis.set_minor_formatter(NullFormatter())
    handles, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside upper center", ncols=len(servers), frameon=False)
    return figure


def main(folder: Path) -> None:
    """Writes throughput.png and latency.png beside the files."""
    servers = {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    if not any("rates" in each for each in servers.values()):
        raise typer.BadParameter(f"{folder} has no figures yet: run benchmarks.serving with --sweeps.")
    with matplotlib.rc_context({"savefig.dpi": 130}):
        for plot in (throughput, latency):
            plot(servers).savefig(file := folder / f"{plot.__name__}.png")
            print(f"Wrote {file}")


if __name__ == "__main__":
    typer.run(main)
