"""What must hold on machines that are not this one."""

import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu import report

from graft_server.kernels.triton.tuning import Tuning

ROOT = Path(__file__).parents[3]
# What Graft installs, and torch, transformers and peft do not.
NOT_ON_A_BARE_MACHINE = [
    "grpc",
    "google.protobuf",
    "pydantic",
    "cachetools",
    "boto3",
    "tenacity",
    "lorax",
    "gguf",
]


def test_kernels_compile_for_every_target_and_fit_its_shared_memory(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    subprocess.run([sys.executable, script, "--short"], env=environment, check=True, timeout=1800)


def test_the_gpu_tests_and_benchmark_need_none_of_the_servers_packages(tmp_path):
    folders = re.search(r"FROM_CHECKOUT := PYTHONPATH=(\S+):", (ROOT / "Makefile").read_text())[1].split(":")
    # Here they are installed. There, only the Makefile's path finds them.
    off_the_path = [each.name for each in ROOT.glob("*/graft_*") if each.parent.name not in folders]
    program = f"""
import runpy, sys, pytest
sys.modules.update(dict.fromkeys({NOT_ON_A_BARE_MACHINE + off_the_path}))
tests = ["server/tests/gpu", "server/tests/kernels/test_sampling.py"]
assert pytest.main(["--collect-only", "-q", "--disable-plugin-autoload", *tests]) == 0
sys.argv[1:] = ["--tiny", "--tuning", "{tmp_path}/tuning.json", "--only", "tune", "kernels", "steps", "host"]
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=900
    )
    assert ended.returncode == 0, ended.stdout[-3000:] + ended.stderr[-3000:]
    assert "| decoding 2 rows, 2 adapters |" in ended.stdout
    assert "shrink/16" in Tuning.read(tmp_path / "tuning.json").tiles


def test_the_report_goes_on_past_a_crash_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "GRACE_SECONDS", 0.1)
    written, path = tmp_path / "written", tmp_path / "report.md"
    stages = [
        report.Stage("Hangs", ["sh", "-c", "trap '' INT; echo so far; sleep 600"], 1),
        report.Stage("Crashes", ["sh", "-c", f"touch {written}; kill -SEGV $$"], 60),
        report.Stage("Works", ["sh", "-c", "echo with $FILE"], 60, files={"FILE": written}),
    ]
    assert not report.write_report(stages, path, os.environ)
    expected = ["| Hangs | stopped", "| Crashes | failed", "| Works | passed", "so far", f"with {written}"]
    assert [each for each in expected if each not in path.read_text()] == []
