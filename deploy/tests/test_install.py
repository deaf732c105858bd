"""Each way to install Graft, in a new environment outside the checkout. The git URL installs HEAD."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from harness.checkpoints import write_adapter, write_model
from harness.server import serve

ROOT = Path(__file__).parents[2]
UV = Path(sysconfig.get_path("scripts")) / "uv"
ASK_WITH_CLIENT = """
import importlib.util, sys, lorax
assert not importlib.util.find_spec("torch")
answer = lorax.Client(sys.argv[1]).generate("Hi", sys.argv[2], "local", max_new_tokens=8)
print(answer.details.generated_tokens)
"""


class Workplace:
    """A folder to run commands in, with nothing that leads back to the checkout."""

    def __init__(self, folder):
        self.folder = folder
        # A copy of what cargo has built spares it the dependencies.
        shutil.copytree(ROOT / "router" / (os.environ.get("CARGO_TARGET_DIR") or "target"), folder / "target")
        path = [each for each in os.get_exec_path() if Path(each) != UV.parent]
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": os.pathsep.join(path),
            "CARGO_TARGET_DIR": str(folder / "target"),
            # The kernels compile in a fraction of the time.
            "CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-Og",
        }

    def run(self, *command):
        return subprocess.check_output(command, cwd=self.folder, env=self.environment, text=True)

    def environment_with(self, name, *requirements):
        """Returns its folder of commands."""
        self.run(UV, "venv", "--python", sys.executable, name)
        self.run(
            UV, "pip", "install", "--python", name, "--constraints", ROOT / "requirements.lock", *requirements
        )
        return self.folder / name / "bin"


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    yield Workplace(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def source_archive(workplace):
    workplace.run(UV, "build", "--sdist", "--out-dir", "dist", ROOT)
    return next(workplace.folder.glob("dist/graft-*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(workplace, source_archive):
    """Built from the archive, as pip does to install one."""
    workplace.run(UV, "build", "--wheel", "--out-dir", "dist", source_archive)
    return next(workplace.folder.glob("dist/graft-*.whl"))


@pytest.fixture(scope="module")
def check_server(workplace):
    model = write_model(workplace.folder / "model", "llama")
    adapter = write_adapter(workplace.folder / "adapter", model)
    workplace.run(UV, "build", "--out-dir", "dist", ROOT / "clients" / "python")
    client = workplace.environment_with("client", *workplace.folder.glob("dist/graft_client-*.whl"))

    def check(commands):
        for command in ("graft", "lorax-launcher", "graft-server", "lorax-server", "graft-router"):
            workplace.run(commands / command, "--help")
        # The environment is not activated, and the system has no compiler on this PATH.
        bare = ["env", "-i", f"HOME={workplace.folder}", "PATH=/nowhere", "AWS_EC2_METADATA_DISABLED=true"]
        with serve(model, prefix=bare, program=commands / "graft", cold=True) as server:
            assert server.get("/info").json()["kernels"].startswith("cpu-")
            assert workplace.run(client / "python", "-c", ASK_WITH_CLIENT, server.url, adapter).strip() == "8"
            assert not any(str(ROOT) in " ".join(child.cmdline()) for child in server.children())

    return check


def test_the_source_archive_has_nothing_that_was_built(source_archive):
    with tarfile.open(source_archive) as archive:
        names = archive.getnames()
    assert not [name for name in names if name.endswith((".so", ".pyc")) or "/router/target/" in name]


def test_the_wheel_from_the_source_archive_serves(workplace, wheel, check_server):
    assert any(name.endswith("/LICENSE") for name in zipfile.ZipFile(wheel).namelist())
    check_server(workplace.environment_with("from-wheel", wheel))


def test_pip_installs_a_server_from_git(workplace, check_server):
    # uv links the dependencies from its cache, where pip would unpack gigabytes.
    commands = workplace.environment_with("from-git", "pip", "--requirements", ROOT / "pyproject.toml")
    workplace.run(commands / "pip", "install", f"git+{ROOT.as_uri()}")
    check_server(commands)
