"""Which GPUs are there, and whether this build of torch can use them."""

import ctypes
import os
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from graft_common.errors import first_line

WAY_OUT = "To serve without a GPU, use --device cpu."


@dataclass(frozen=True)
class GpuSurvey:
    # Whether the process was given a GPU, whatever torch makes of it.
    visible: bool
    # The compute capability of each GPU that torch can open.
    usable: tuple[tuple[int, int], ...] = ()
    # What torch said, if it could open none.
    complaint: str = ""
    # The newest CUDA that the driver runs.
    driver: tuple[int, int] | None = None
    torch_cuda: str | None = None
    # As torch lists them: "sm_90" is a binary, and "compute_90" can be compiled for anything newer.
    torch_targets: tuple[str, ...] = ()


def survey_gpus() -> GpuSurvey:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        complaint, usable = "", []
        try:
            if torch.cuda.is_available():
                usable = [torch.cuda.get_device_capability(each) for each in range(torch.cuda.device_count())]
        except RuntimeError as error:
            complaint = first_line(error)
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    visible = bool(usable) or (not hidden and any(Path("/dev").glob("nvidia[0-9]*")))
    return GpuSurvey(
        visible,
        tuple(usable),
        complaint or next((str(each.message).split(". ")[0] for each in caught), ""),
        _driver_version() if visible else None,
        torch.version.cuda,
        tuple(torch.cuda.get_arch_list()) if usable else (),
    )


def gpu_fault(survey: GpuSurvey, rank: int, required: bool) -> str | None:
    """Why this rank cannot start, with the way out. None also where there is no GPU and none is required."""
    if not survey.visible:
        return f"--device cuda finds no GPU. In a container, add --gpus all. {WAY_OUT}" if required else None
    if not survey.usable:
        return f"A GPU is visible, but {_why_unopened(survey)} {WAY_OUT}"
    if rank >= len(survey.usable):
        return f"Each shard needs a GPU, and {len(survey.usable)} are visible. Lower --num-shard."
    major, minor = capability = survey.usable[rank]
    if not any(_runs_on(target, capability) for target in survey.torch_targets):
        build = "CUDA 12.6" if capability < (7, 5) else "CUDA 13"
        return (
            f"GPU {rank} is sm_{major}{minor}, and this torch has code for {' '.join(survey.torch_targets)} "
            f"only. Install torch's {build} build. {WAY_OUT}"
        )
    return None


def _why_unopened(survey: GpuSurvey) -> str:
    if survey.driver is None:
        return "its driver's libcuda does not load. Install NVIDIA's driver, or its container toolkit."
    major, minor = survey.driver
    fitting = f"Install torch's CUDA {major} build" if major >= 12 else "Update the driver to 525 or newer"
    if survey.torch_cuda is None:
        return f"this torch is built without CUDA. {fitting}."
    if int(survey.torch_cuda.partition(".")[0]) > major:
        return f"its driver runs up to CUDA {major}.{minor} and torch needs {survey.torch_cuda}. {fitting}."
    return f"torch cannot open it ({survey.complaint or 'it gives no cause'}). Check it with nvidia-smi."


def _runs_on(target: str, capability: tuple[int, int]) -> bool:
    found = re.match(r"(sm|compute)_(\d+)(\d)", target)
    if not found:
        return False
    built = int(found[2]), int(found[3])
    return built <= capability and (found[1] == "compute" or built[0] == capability[0])


def _driver_version() -> tuple[int, int] | None:
    number = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None
