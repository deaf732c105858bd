"""Prints verdicts, for a person or for a program."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from graft_common.logs import printable
from graft_common.sizes import format_bytes
from graft_tools.check.verdict import Verdict

# In a pipe nothing is wrapped, so that grep finds whole ids and reasons.
UNWRAPPED = 100_000


def print_json(model_id: str, verdicts: Sequence[Verdict]) -> None:
    print(json.dumps({"model_id": model_id, "adapters": list(map(asdict, verdicts))}, indent=2))


def print_table(verdicts: Sequence[Verdict]) -> None:
    columns = [
        Column(title, overflow="fold") for title in ("Adapter", "Loads", "Memory", "As in LoRAX", "Details")
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for verdict in verdicts:
        # Text, since rich would read a plain string as markup.
        table.add_row(*(Text(printable(cell.encode(errors="replace").decode())) for cell in _cells(verdict)))
    console = Console() if Console().is_terminal else Console(width=UNWRAPPED)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
    loading = sum(verdict.loads for verdict in verdicts)
    differing = sum(bool(verdict.differs_from_lorax) for verdict in verdicts)
    print(f"\n{loading} of {len(verdicts)} will load. {differing} will answer differently than in LoRAX.")


def _cells(verdict: Verdict) -> tuple[str, ...]:
    if not verdict.loads:
        return verdict.id, "NO", "", "", str(verdict.refusal)
    details = "\n".join(["; ".join(verdict.changes), *verdict.differs_from_lorax, *verdict.warnings])
    memory = format_bytes(verdict.memory_bytes or 0)
    return verdict.id, "yes", memory, "NO" if verdict.differs_from_lorax else "yes", details
