"""LoRAX's flags that Graft does not act on. Each one's help is also its notice or refusal."""

from dataclasses import dataclass
from typing import Annotated, Literal

from graft_launcher.config.flags.declaration import Section, Switch

no_effect = Section.NO_EFFECT.flag
refused = Section.REFUSED.flag

NO_ADMISSION_DELAY = "With continuous batching, prefills join every step that has room after the decodes."
PRIVATE_LINKS = "The sockets are in a private temporary folder, so two servers never collide."
NO_TUNNEL = "Graft opens no tunnel; run ngrok beside it."


@dataclass(frozen=True, repr=False)
class IgnoredFlags:
    backend: Annotated[
        Literal["fa2", "flashinfer"] | None,
        no_effect("Attention runs on Graft's own kernels; see --kernels."),
    ] = None
    disable_custom_kernels: Annotated[
        bool, no_effect("For plain torch operations, use --kernels reference.", "--disable-custom-kernels")
    ] = False
    disable_sgmv: Annotated[
        bool, no_effect("Adapters run on Graft's own kernels; see --kernels.", "--disable-sgmv")
    ] = False
    compile_batch_size: Annotated[
        int | None, no_effect("CUDA graphs of all sizes are captured at startup.")
    ] = None
    chunked_prefill: Annotated[
        Switch | None, no_effect("Chunked prefill is always on; see --max-step-tokens.")
    ] = None
    eager_prefill: Annotated[Switch | None, no_effect(NO_ADMISSION_DELAY)] = None
    waiting_served_ratio: Annotated[float | None, no_effect(NO_ADMISSION_DELAY, min=0)] = None
    max_waiting_tokens: Annotated[int | None, no_effect(NO_ADMISSION_DELAY, min=0)] = None
    shard_uds_path: Annotated[str | None, no_effect(PRIVATE_LINKS)] = None
    ngrok_authtoken: Annotated[str | None, no_effect(NO_TUNNEL)] = None
    ngrok_edge: Annotated[str | None, no_effect(NO_TUNNEL)] = None


@dataclass(frozen=True, repr=False)
class RefusedFlags:
    ngrok: Annotated[bool, refused(NO_TUNNEL, "--ngrok")] = False
