"""Writes the page of the docs."""

from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version

from benchmarks.families.comparison import CHUNK, NEW_TOKENS, PROMPT_LENGTHS, TOLERANCE
from benchmarks.families.verdict import Outcome, Result, Verdict

INTRODUCTION = """\
# Model families

This page lists every causal language model in transformers {transformers}, and says whether and how Graft
serves it. The first command writes this page, and the second checks just two families:

```sh
make families
.venv/bin/python -m benchmarks.families bloom dbrx
```

For each family, the command builds a tiny model with random weights, and a LoRA adapter on its linear layers,
routers and stacked experts. One request with the adapter and one without run in the same steps, on a CPU in
float32. Their prompts have {prompts[0]} and {prompts[1]} tokens and come in chunks of {chunk}, and each
request generates {new_tokens} tokens. A family is served if every logprob is within {tolerance} of that from
transformers and PEFT {peft}. A tiny model has only one setting of its family's options, so the table shows
that a family's code works, and not that each of its checkpoints does.

| Outcome with `--model-impl transformers` | Families |
|-|-|
{counts}

[Other decoders](../guides/other-decoders.md#how-a-model-runs) explains the ways. For a slower way, the note
says why paged attention does not fit. Where the column "Native" has a difference, `--model-impl auto` uses
Graft's own code, and that is its largest difference.

| Family | Way | Largest difference | Native | Note |
|-|-|-|-|-|
"""
OUTCOMES: dict[Outcome, str] = {
    "served": "Served",
    "refused": "Refused, with the cause",
    "not built": "Not tested, because no tiny model could be built",
    "failed": "Failed with an error",
    "wrong": "Answered wrongly",
}


def page(verdicts: Sequence[Verdict]) -> str:
    outcomes = Counter(each.transformers.outcome for each in verdicts)
    ways = Counter(each.transformers.way for each in verdicts if each.transformers.outcome == "served")
    counts = {label: outcomes[outcome] for outcome, label in OUTCOMES.items()} | {"All": len(verdicts)}
    rows = [f"| {label} | {count} |" for label, count in counts.items()]
    rows[0] = rows[0].removesuffix("|") + f"({', '.join(f'{n} {way}' for way, n in ways.most_common())}) |"
    return INTRODUCTION.format(
        transformers=version("transformers"),
        peft=version("peft"),
        prompts=PROMPT_LENGTHS,
        chunk=CHUNK,
        new_tokens=NEW_TOKENS,
        tolerance=TOLERANCE,
        counts="\n".join(rows),
    ) + "".join(f"{row(each)}\n" for each in verdicts)


def row(verdict: Verdict) -> str:
    result, native = verdict.transformers, verdict.native
    way = result.way if result.outcome == "served" else f"**{result.outcome}**"
    own = "" if not native else _difference(native) if native.outcome == "served" else native.outcome
    note = _sentence(result.note) + (f" Native: {_sentence(native.note)}" if native and native.note else "")
    return f"| `{verdict.family}` | {way} | {_difference(result)} | {own} | {note.strip()} |"


def _difference(result: Result) -> str:
    return "" if result.difference is None else f"{result.difference:.0e}"


def _sentence(note: str) -> str:
    """The first, which has the cause."""
    first = note.partition(". ")[0].removesuffix(".").replace("|", "/")
    return first and f"{first[0].upper()}{first[1:]}."
