"""A first run on a GPU, in under ten minutes: tests, tuning and benchmarks, written into one report.

Each stage is a process with a time limit, so that a crash or a hang costs only that stage.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

TESTS = ["server/tests/gpu", "server/tests/kernels/test_sampling.py", "-k", "triton"]
# For an interrupted stage to print what it has.
GRACE_SECONDS = 5
MAX_OUTPUT_LINES = 600
BYTES_PER_TEST_WORKER = 8 * 2**30


@dataclass(frozen=True)
class Stage:
    title: str
    command: Sequence[str]
    # Any time that earlier stages leave is added.
    seconds: float
    prints_markdown: bool = True
    # Each of these variables is set to its file, if that exists by then.
    files: Mapping[str, Path] = field(default_factory=dict)


def write_report(stages: Sequence[Stage], path: Path, environment: Mapping[str, str]) -> bool:
    """Writes it anew after each stage, and says whether all passed."""
    summary, sections = ["| Stage | Result | Seconds |", "|-|-|-|"], []
    deadline, passed = time.monotonic(), True
    for stage in stages:
        start, deadline = time.monotonic(), deadline + stage.seconds
        files = {name: str(file) for name, file in stage.files.items() if file.exists()}
        result, output = _run(stage.command, deadline - start, {**environment, **files})
        passed &= result == "passed"
        summary.append(f"| {stage.title} | {result} | {time.monotonic() - start:.0f} |")
        print(f"{stage.title}: {result}", flush=True)
        lines = output.strip().splitlines()[-MAX_OUTPUT_LINES:]
        sections += [
            "",
            f"## {stage.title}",
            "",
            *(lines if stage.prints_markdown else ["```", *lines, "```"]),
        ]
        path.write_text("\n".join(["# GPU report", "", *summary, *sections, ""]))
    return passed


def _run(command: Sequence[str], limit: float, environment: Mapping[str, str]) -> tuple[str, str]:
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
        try:
            status = process.wait(max(0, limit - GRACE_SECONDS))
            result = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            result = "stopped at its time limit"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return result, output.read()


def _gpu_memory() -> int:
    """Asked in another process, so that this one holds none of it."""
    program = "import torch; print(torch.cuda.is_available() and torch.cuda.mem_get_info()[0] or 0)"
    return int(subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for report.md and tuning.json")
    parser.add_argument("--tiny", action="store_true", help="rehearse it, which needs no GPU")
    options, start, memory = parser.parse_args(), time.monotonic(), _gpu_memory()
    if not memory and not options.tiny:
        sys.exit("This needs an NVIDIA GPU. To rehearse it without one: make gpu-report REPORT_FLAGS=--tiny")
    options.folder.mkdir(parents=True, exist_ok=True)
    report, tuning = options.folder / "report.md", options.folder / "tuning.json"
    tuning.unlink(missing_ok=True)

    tests = [sys.executable, "-m", "pytest", *TESTS, "-q", "--tb=short", "--disable-warnings"]
    tests.append("--show-capture=no")
    # Most of their time goes into compiling, which takes one core.
    workers = min(os.cpu_count() or 1, memory // BYTES_PER_TEST_WORKER)
    if workers > 1 and find_spec("xdist"):
        tests += [f"--numprocesses={workers}", "--max-worker-restart=50"]
    benchmark = [sys.executable, "-m", "benchmarks.gpu", *["--tiny"] * options.tiny, "--only"]
    tuned = {"GRAFT_GPU_TUNING": tuning}
    # The self-test comes after the tests, which have compiled its kernels side by side.
    stages = [
        Stage("Tests", tests, 220 - (time.monotonic() - start), prints_markdown=False),
        Stage("Self-test", [*benchmark, "self-test"], 45),
        Stage("Tuning", [*benchmark, "tune", f"--tuning={tuning}", "--tune-seconds=90"], 115),
        Stage("Steps", [*benchmark, "steps", "host"], 120, files=tuned),
        Stage("Kernels", [*benchmark, "kernels"], 80, files=tuned),
    ]
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    # Only the last tracebacks fit in the report, so pytest's line for each failure must hold its cause.
    environment["COLUMNS"] = "300"
    environment["TRITON_INTERPRET"] = "0" if memory else "1"
    passed = write_report(stages, report, environment)
    print(f"The report is {report}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
