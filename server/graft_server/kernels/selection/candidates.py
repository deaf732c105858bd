"""Which back ends and type suit a device. Pure, so that it can be tested for devices that are not here."""

from dataclasses import dataclass

import torch

from graft_common.errors import RefusalError

OLDEST_FOR_TRITON = (7, 5)
# What Triton's tiles are sized for: sm_86, sm_89 and sm_120 have this much for a block, and sm_75 the second.
MIN_SHARED_MEMORY, MIN_SHARED_MEMORY_BEFORE_SM_80 = 99 * 1024, 64 * 1024
# The activations of these model types are known to leave float16's range.
OVERFLOWS_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4")


@dataclass(frozen=True)
class DeviceTraits:
    # None on a CPU.
    capability: tuple[int, int] | None = None
    # For one block of threads, at most.
    shared_memory: int = 0
    multiprocessors: int = 1
    name: str = ""
    cpu_variants: tuple[str, ...] = ()
    # Whether Triton runs its kernels in Python, on a CPU.
    interpreted: bool = False

    @property
    def lacks_bfloat16(self) -> bool:
        return self.capability is not None and self.capability < (8, 0)


@dataclass(frozen=True)
class Candidates:
    # To be tried in this order.
    names: list[str]
    dtype: torch.dtype
    notices: list[str]


def candidates(wanted: str, traits: DeviceTraits, dtype: torch.dtype) -> Candidates:
    notices = []
    if traits.capability is None:
        fast = [f"cpu-{variant}" for variant in traits.cpu_variants]
        lack = "No native kernels suit this CPU"
    elif traits.capability < OLDEST_FOR_TRITON:
        fast, lack = [], "Triton needs sm_75 or newer, and this GPU is sm_{}{}".format(*traits.capability)
    elif traits.shared_memory < (
        MIN_SHARED_MEMORY_BEFORE_SM_80 if traits.lacks_bfloat16 else MIN_SHARED_MEMORY
    ):
        fast, lack = [], f"This GPU has only {traits.shared_memory // 1024} KiB of shared memory for a block"
    else:
        fast, lack = ["triton"], ""

    choices = {"auto": [*fast, "reference"]}
    if traits.cpu_variants:
        choices["cpu"] = fast
    choices |= {name: [name] for name in [*fast, *["triton"] * traits.interpreted, "reference"]}
    if wanted not in choices:
        raise RefusalError(f"--kernels {wanted} cannot run on this device. Use one of: {', '.join(choices)}.")
    if wanted == "auto" and not fast:
        notices.append(f"{lack}, so the slower reference back end is used.")

    # Not float16, which would overflow in some models.
    if dtype == torch.bfloat16 and traits.lacks_bfloat16:
        dtype = torch.float32
        notices.append(
            "This device has no bfloat16, so float32 is used. --dtype float16 is half the size and much "
            "faster, but overflows in some models, such as Gemma 2 and later."
        )
    return Candidates(choices[wanted], dtype, notices)


def default_dtype(stored: torch.dtype, model_type: str, traits: DeviceTraits) -> torch.dtype:
    """Without --dtype. A request whose activations do overflow float16 fails with an error that says so."""
    if stored == torch.bfloat16 and traits.lacks_bfloat16 and not model_type.startswith(OVERFLOWS_FLOAT16):
        return torch.float16
    return stored
