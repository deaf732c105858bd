"""Judges families, each in a process of its own, and writes the table once all have a verdict."""

import argparse
import json
import multiprocessing
import sys
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.families.table import page, row
from benchmarks.families.verdict import Result, Verdict, judge

FAMILY_SECONDS = 180


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("families", nargs="*", help="Model types to judge. The default is all of them.")
    parser.add_argument("--verdicts", type=Path, default=Path("build/families"), help="Where they are kept.")
    parser.add_argument("--resume", action="store_true", help="Skip the families that have a verdict.")
    parser.add_argument("--table", type=Path, help="The page to write.")
    arguments = parser.parse_args()
    known = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := sorted(set(arguments.families) - set(known)):
        parser.error(f"transformers has no causal model of type {unknown[0]}")

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.verdicts.mkdir(parents=True, exist_ok=True)
    files = {family: arguments.verdicts / f"{family}.json" for family in known}
    verdicts = []
    for family in arguments.families or known:
        if not (arguments.resume and files[family].exists()):
            _judge_apart(family, files[family])
        verdicts.append(_read(files[family]))
        print(row(verdicts[-1]), flush=True)
    if arguments.table:
        if missing := [family for family, file in files.items() if not file.exists()]:
            sys.exit(f"The table needs a verdict for {missing[0]} too. Run all families, with --resume.")
        arguments.table.write_text(page([_read(file) for file in files.values()]))
    results = [result for each in verdicts for result in (each.transformers, each.native) if result]
    if any(each.outcome in ("wrong", "failed") for each in results):
        sys.exit("Some families answered wrongly or failed.")


def _judge_apart(family: str, file: Path) -> None:
    """A fork saves importing torch again, and a crash or a hang costs just one family."""
    file.unlink(missing_ok=True)
    process = multiprocessing.get_context("fork").Process(target=lambda: _write(file, judge(family)))
    process.start()
    process.join(FAMILY_SECONDS)
    process.kill()
    process.join()
    if not file.exists():
        _write(file, Verdict(family, Result("failed", note=f"its process ended with {process.exitcode}")))


def _write(file: Path, verdict: Verdict) -> None:
    file.write_text(json.dumps(asdict(verdict)))


def _read(file: Path) -> Verdict:
    family, *results = json.loads(file.read_text()).values()
    return Verdict(family, *(Result(**each) for each in results if each))


if __name__ == "__main__":
    main()
