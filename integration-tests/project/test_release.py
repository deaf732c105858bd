"""What can be checked of a release without making one."""

import subprocess
from importlib.metadata import version
from pathlib import Path

from harness.programs import require_program

ROOT = Path(__file__).parents[2]
CHECK_VERSIONS = ROOT / "scripts" / "check_versions.py"


def test_the_workflows_pass_actionlint():
    subprocess.run([require_program("actionlint"), *ROOT.glob(".github/workflows/*")], check=True)


def test_all_parts_have_one_version():
    subprocess.run([CHECK_VERSIONS, f"v{version('graft')}"], check=True)


def test_another_tag_is_refused():
    check = subprocess.run([CHECK_VERSIONS, "v0.0.0"], capture_output=True, text=True)
    assert check.returncode == 1
    assert f"router/Cargo.toml has {version('graft')}, but the tag is v0.0.0" in check.stderr
