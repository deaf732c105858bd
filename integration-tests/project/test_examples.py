"""What a newcomer is told to run gives what the pages say."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def test_each_printed_request_works_and_each_adapter_gives_its_documented_answer(smollm):
    printed = subprocess.check_output(
        [sys.executable, EXAMPLES / "print_requests.py"], input=smollm.log(), text=True
    )
    commands = dict(re.findall(r"The (\w+) \w+:\n(curl .*)", printed))
    answers = {
        name: json.loads(subprocess.check_output(f"{command} --silent", shell=True))["generated_text"]
        for name, command in commands.items()
    }
    documented = dict(
        re.findall(r"\| `adapters/(\w+)` \|.*\| `(.*)` \|", (EXAMPLES / "README.md").read_text())
    )
    base_answer = answers.pop("base")
    assert "Paris" in base_answer
    assert base_answer not in answers.values()
    assert len(answers) >= 2
    assert answers == documented


def test_the_client_pages_example_runs(smollm):
    code, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/client.md").read_text(), re.DOTALL)
    code = code.replace("http://127.0.0.1:3000", smollm.url).replace('"examples/', f'"{EXAMPLES}/')
    with_adapter, streamed = subprocess.check_output([sys.executable, "-c", code], text=True).split("\n", 1)
    assert with_adapter.startswith("Arrr")
    assert "Paris" in streamed
