"""Makes real shards fail, or follow a script, on the cue of files in the folder FAULTS."""

import json
import os
import signal
import threading
import time
from pathlib import Path

# Reading an adapter of this rank crashes the shard.
POISONED_RANK = 13


def strike(fault):
    if fault.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, fault))
    elif fault == "stuck":
        threading.Event().wait()
    else:
        raise {"device error": RuntimeError("an illegal memory access"), "no memory": MemoryError()}[fault]


def follow_script(script):
    """The model wants the script's next token most, and its last token next. A grammar may forbid both."""
    from graft_server.sampling.sampler import Sampler

    start = Sampler.start

    def scripted_start(self, logits, positions, *rest):
        tokens = json.loads(script.read_text())
        for row, position in enumerate(positions):
            logits[row, tokens[-1]] += 100
            logits[row, tokens[min(len(position.tokens) - position.prompt_length, len(tokens) - 1)]] += 200
        return start(self, logits, positions, *rest)

    Sampler.start = scripted_start


def install(command):
    if "SKIP_TRITON_SELF_TEST" in os.environ:
        from graft_server.kernels.selection.triton_setup import TritonSetup

        TritonSetup.tested = lambda setup: setup
    if "FAULTS" not in os.environ:
        return
    cues, rank = Path(os.environ["FAULTS"]), next(word for word in command if word.startswith("--rank="))[7:]
    if (cues / "no start").exists():
        os._exit(7)
    if (cues / "script").exists():
        follow_script(cues / "script")
    from graft_server.worker.model_runner import ModelRunner
    from graft_server.worker.shard import Shard

    start, prepare = ModelRunner.start, Shard.prepare_adapter

    def faulty_start(self, step):
        cue = cues / f"rank {rank}"
        if cue.exists():
            plan = json.loads(cue.read_text())
            # In the middle of an answer.
            under_way = [row for row in step.rows if len(row.tokens) == 1 and row.start > plan["after"]]
            if under_way:
                cue.unlink()
                strike(plan["fault"])
        poison = cues / "poison"
        if poison.exists() and any(row.tokens[1:4] == json.loads(poison.read_text()) for row in step.rows):
            strike("SIGSEGV")
        return start(self, step)

    def faulty_prepare(self, handle, files, *rest):
        if (cues / "poison").exists():
            # Long enough for the poisoned request to crash the shard in the middle of the reading.
            time.sleep(1)
        if (cues / "slow disk").exists():
            (cues / "reading").touch()
            while (cues / "slow disk").exists():
                time.sleep(0.02)
        if json.loads((files / "adapter_config.json").read_text())["r"] == POISONED_RANK:
            strike("SIGSEGV")
        return prepare(self, handle, files, *rest)

    ModelRunner.start, Shard.prepare_adapter = faulty_start, faulty_prepare
