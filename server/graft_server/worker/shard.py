"""Puts one rank together from the launcher's plan."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from graft_common.errors import RefusalError
from graft_server.adapters.changes import BaseModel
from graft_server.adapters.loaded import ResidentAdapter
from graft_server.adapters.loader import load_adapter
from graft_server.adapters.merging import Merge
from graft_server.adapters.settings import with_own_settings
from graft_server.distributed.parallel_state import Meeting, Ranks
from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.kernels.selection.selector import choose_kernels
from graft_server.layers.binder import Binder
from graft_server.layers.rope import length_regimes
from graft_server.layers.vocabulary import settle_tying
from graft_server.models.config import ModelConfig, read_config
from graft_server.models.decoder import Decoder
from graft_server.models.encoder import Encoder
from graft_server.platforms.device import thread_count, use_device
from graft_server.pooling.pooler import Pooler, load_pooler
from graft_server.sampling.params import Watermark
from graft_server.spec.cache_groups import cache_groups
from graft_server.text.tokenizer_cache import OwnTokenizers
from graft_server.weights.checkpoint import Checkpoint
from graft_server.worker.model_runner import Runner
from graft_server.worker.plan import Plan
from graft_server.worker.step import NewRequest, Step, StepRow


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def new_model(config: ModelConfig, ranks: Ranks) -> Decoder | Encoder:
    """Its layout only: it has no weights until it is loaded."""
    if config.spec.task == "generate":
        return Decoder(config.spec, ranks)
    return Encoder(config.spec, ranks)


class Shard:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        device: torch.device,
        rank: int = 0,
        meeting: Meeting | None = None,
        tokenizer_folder: Path | None = None,
    ) -> None:
        """The first rank gets the folder of the exported tokenizer."""
        config = read_config(folder, plan.quantize)
        self._tokenizers = (
            OwnTokenizers(folder, tokenizer_folder, config.tokenizer_purpose) if tokenizer_folder else None
        )
        stage, place = divmod(rank, len(plan.head_bounds) - 1)
        ranks, meeting = Ranks(place, plan.head_bounds, stage, plan.layer_bounds), meeting or Meeting()
        self.has_results = ranks.in_last_stage and place == 0
        self.threads = thread_count(meeting.ranks_on_node)
        use_device(device)
        choice = choose_kernels(
            plan.kernels, device, getattr(torch, plan.dtype), self.threads, plan.moe_kernel
        )
        # The native kernels have their own threads, and two spinning pools ruin each other.
        torch.set_num_threads(1 if choice.kernels.name.startswith("cpu") else self.threads)

        checkpoint = Checkpoint(folder, config.quantization)
        config = replace(config, spec=settle_tying(config.spec, checkpoint))
        self.spec = config.spec
        self._config = config
        self.cache_groups = cache_groups(self.spec)
        self.rope_fixed_until, self.rope_has_two_regimes = length_regimes(config.ropes)
        self.plan = replace(plan, dtype=dtype_name(choice.dtype), kernels=choice.kernels.name)
        self.notices = [*choice.notices, *config.quantization.notices]
        self.runs_ahead = choice.kernels.runs_ahead
        self.steps_in_flight = max(ranks.stages, 2 if self.runs_ahead else 1)

        self._kernels = choice.kernels
        binder = Binder(choice.kernels, checkpoint, plan.max_step_tokens)
        self._model = model = new_model(config, ranks)
        self.base = BaseModel(plan.model_id, self.spec, model.layout, checkpoint)
        unread = [self.spec.names.unused]
        if isinstance(model, Decoder):
            unread += model.tensors_elsewhere()
            model.load(binder, config.ropes, plan.max_total_tokens, plan.kv_blocks)
        else:
            model.load(binder)
        checkpoint.require_all_read(harmless="|".join(unread))
        self.weight_bytes, self._caches = binder.weight_bytes, list(binder.caches.values())
        watermark = Watermark(plan.watermark_gamma, plan.watermark_delta)
        self.runner = Runner(model, choice.kernels, watermark, self._pooler(folder), config.suppressed_tokens)
        ranks.connect(meeting, device)
        # What loading left in the allocator would count toward the measured peak.
        torch.cuda.empty_cache()

    def _pooler(self, folder: Path) -> Pooler | None:
        if not self._config.embedding:
            return Pooler() if self.spec.task == "embed" else None
        prompt_tokens = self._tokenizers.base.settings["prompt_tokens"] if self._tokenizers else 0
        return load_pooler(self._config.embedding, folder, self.spec.hidden_size, prompt_tokens)

    @property
    def plan_digest(self) -> str:
        # Nodes may have different processors.
        plan = replace(self.plan, kernels=self.plan.kernels.partition("-")[0])
        return hashlib.sha256(repr((plan, self._config)).encode()).hexdigest()

    @property
    def kv_bytes(self) -> int:
        return sum(cache.nbytes for cache in self._caches)

    def rehearse(self) -> None:
        """Takes as much memory as the limits let a step take. One KV block is enough for it."""
        self._model.rehearse(self.plan.max_step_tokens, self.plan.max_total_tokens)

    def resize_pool(self, kv_blocks: int) -> None:
        """Before the warm-up, on the back ends that run on GPUs."""
        for cache in self._caches:
            cache.resize(kv_blocks * len(self.cache_groups))
        self.plan = replace(self.plan, kv_blocks=kv_blocks)

    def record_graphs(self) -> None:
        if isinstance(self._model, Decoder) and self.plan.graph_rows:
            self._model.record(min(self.plan.graph_rows, self.plan.max_step_tokens), self.plan.graph_rank)

    def warm_up(self) -> None:
        """Rehearses the limits, then takes short prompts through every kernel and collective, and a graph."""
        self.rehearse()
        self.record_graphs()
        longest = min(BLOCK_SIZE, self.plan.max_step_tokens, self.plan.max_total_tokens, self.spec.vocab_size)
        blocks = range(len(self.cache_groups))
        rows = [
            StepRow(0, 0, list(range(length)), new_blocks=blocks, samples=True) for length in (longest, 1)
        ]
        results = [self.runner.run(Step([row], [NewRequest(0)]))[0] for row in rows]
        self.runner.forget()
        if any(result.failure for result in results):
            raise RefusalError(
                f"The model's output is not finite in {self.plan.dtype}. "
                "Check its weights, or use a wider --dtype."
            )

    def prepare_adapter(self, handle: int, files: Path | Merge) -> ResidentAdapter:
        adapter = load_adapter(files, self.base, self._kernels)
        folder = files.folders[0] if isinstance(files, Merge) else files
        adapter = with_own_settings(adapter, folder, self.spec, self._tokenizers)
        self.runner.offer_adapter(handle, adapter)
        return adapter
