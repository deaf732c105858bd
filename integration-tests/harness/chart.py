"""Renders the Helm chart."""

import json
import subprocess
from pathlib import Path

import yaml

from harness.programs import require_program

CHART = Path(__file__).parents[2] / "charts" / "graft"


def render(values):
    """The objects of a release named prod, by kind."""
    command = [require_program("helm"), "template", "prod", CHART, "--values", "-"]
    helm = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert helm.returncode == 0, helm.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(helm.stdout) if each}


def container(objects):
    (only,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    return only
