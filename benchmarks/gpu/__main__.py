"""Prints the tables. With --tiny it only shows that it runs, which it does under Triton's interpreter too."""

import argparse
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu.card import measure_card
from benchmarks.gpu.sections import Sections
from graft_server.kernels.selection.selector import read_traits
from graft_server.kernels.selection.triton_setup import DISABLED_VARIABLE, DeviceLostError, untested_setup
from graft_server.platforms.device import device_name, select_device, use_expandable_segments

SECTIONS = ["self-test", "tune", "kernels", "steps", "host"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=["kernels", "steps", "host"])
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--context", type=int, default=1024, help="tokens before each decoded one")
    parser.add_argument("--tuning", type=Path, default=Path("tuning.json"), help="the file that tune writes")
    parser.add_argument("--tune-seconds", type=float, default=300)
    options, device = parser.parse_args(), select_device(0)
    if device.type != "cuda" and not options.tiny and options.only != ["host"]:
        sys.exit("This benchmark needs an NVIDIA GPU. Without one, use --tiny or --only host.")
    use_expandable_segments(device)
    # The host's tensors are tiny, and waking threads for them would be all that is measured.
    torch.set_num_threads(1)
    traits = read_traits(device)
    dtype = torch.float16 if traits.lacks_bfloat16 else torch.bfloat16
    card, setup = measure_card(device, dtype), untested_setup(device, traits, dtype)
    if device.type == "cuda" or "self-test" in options.only:
        setup = setup.tested()
    limits = (
        f"{card.bytes_per_second / 1e9:.0f} GB/s and {card.flop_per_second / 1e12:.0f} TFLOP/s in {dtype}"
    )
    print(f"{device_name(device)}, with {limits}. torch {version('torch')}, Triton {version('triton')}.")
    print(
        *setup.notices, f"Kernels that are not used: {', '.join(sorted(setup.disabled)) or 'none'}.", sep="\n"
    )

    sections = Sections(card, setup, options.tiny, 8 if options.tiny else options.context)
    for name in options.only:
        print()
        if name == "tune":
            sections.tune(options.tuning, options.tune_seconds)
        elif name == "self-test":
            sections.failures += setup.notices
        else:
            getattr(sections, name)()
    sys.exit(bool(sections.failures))


if __name__ == "__main__":
    try:
        main()
    except DeviceLostError as error:
        # Only a new process can use the GPU again.
        print(error, flush=True)
        subprocess.run(sys.orig_argv, env=os.environ | {DISABLED_VARIABLE: error.setting}, check=False)
        sys.exit(1)
