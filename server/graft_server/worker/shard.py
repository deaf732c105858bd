"""Puts one rank together from the launcher's plan."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from graft_common.errors import RefusalError
from graft_server.adapters.changes import BaseModel
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.adapters.loader import load_adapter
from graft_server.adapters.merging import Merge
from graft_server.distributed.parallel_state import ParallelState, Rendezvous
from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.kernels.selection.selector import choose_kernels
from graft_server.layers.binder import Binder
from graft_server.layers.vocabulary import resolve_weight_tying
from graft_server.models.config import ModelConfig, read_config
from graft_server.models.factory import new_model, open_checkpoint
from graft_server.models.transformers_impl.model import TransformersModel
from graft_server.multimodal.inputs import ImageFile, ImageSpan
from graft_server.multimodal.vision import Vision
from graft_server.platforms.device import thread_count, use_device, use_expandable_segments
from graft_server.pooling.heads import load_heads
from graft_server.sampling.params import Watermark
from graft_server.text.tokenizer_cache import TokenizerCache
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.weight_cache import WeightCacheSettings
from graft_server.worker.model_runner import ModelRunner
from graft_server.worker.plan import Plan
from graft_server.worker.step import NewRequest, Step, StepRow
from graft_server.worker.tasks import TaskDefaults


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Shard:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        device: torch.device,
        rank: int = 0,
        rendezvous: Rendezvous | None = None,
        tokenizer_folder: Path | None = None,
        ranks_on_node: int = 1,
        weight_cache: WeightCacheSettings | None = None,
    ) -> None:
        """The first rank gets the folder of the exported tokenizer."""
        config = read_config(folder, plan.quantize, plan.model_impl, plan.trust_remote_code)
        self._tokenizers = (
            TokenizerCache(folder, tokenizer_folder, config.export_options) if tokenizer_folder else None
        )
        pp_rank, tp_rank = divmod(rank, len(plan.head_bounds) - 1)
        parallel = ParallelState(tp_rank, plan.head_bounds, pp_rank, plan.layer_bounds)
        self.has_results = parallel.is_last_stage and tp_rank == 0
        self.threads = thread_count(ranks_on_node)
        use_device(device)
        use_expandable_segments(device)
        choice = choose_kernels(
            plan.kernels, device, getattr(torch, plan.dtype), self.threads, plan.moe_kernel
        )
        # The native kernels have their own threads, and two spinning pools ruin each other.
        torch.set_num_threads(1 if choice.kernels.name.startswith("cpu") else self.threads)

        checkpoint = open_checkpoint(folder, config, weight_cache)
        config = replace(config, spec=resolve_weight_tying(config.spec, checkpoint))
        self.notices = [*choice.notices, *config.notices, *config.quantization.notices]
        self.vision = None if plan.text_only else self._open_vision(folder, config, checkpoint, choice.dtype)
        if not self.vision:
            config = replace(config, spec=replace(config.spec, vision=None))
        self.spec = config.spec
        self._config = config
        self.rope_fixed_until, self.rope_has_two_regimes = config.rope_regimes
        self.plan = replace(
            plan, dtype=dtype_name(choice.dtype), kernels=choice.kernels.name, model_impl=config.model_impl
        )
        # transformers' code takes token ids from the host, so a step must wait for the one before.
        is_async = choice.kernels.is_async and not config.survey
        self.copies_states = not config.survey
        self.steps_in_flight = max(parallel.pp_size, 2 if is_async else 1)

        self.kernels = choice.kernels
        self._kernels_signature = choice.signature if parallel.tp_size > 1 else ""
        binder = Binder(choice.kernels, checkpoint, plan.max_step_tokens, plan.state_slots)
        self.model = model = new_model(config, parallel, choice.dtype)
        self.base = BaseModel(plan.model_id, self.spec, model.layout, checkpoint)
        model.load(binder, plan.max_total_tokens, plan.kv_blocks)
        if self.vision:
            self.vision.load(binder, model.layout)
        self.heads = load_heads(self.spec, config.pooling, folder, checkpoint)
        checkpoint.require_all_read(harmless="|".join([self.spec.names.unused, *model.other_stage_tensors()]))
        self.cache_groups = model.cache_groups
        if isinstance(model, TransformersModel):
            self.notices += model.notices
        self._plan_caches(plan.kv_blocks)
        self.weight_bytes, self._caches = binder.weight_bytes, list(binder.caches.values())
        watermark = Watermark(plan.watermark_gamma, plan.watermark_delta)
        defaults = TaskDefaults(self.heads, config.suppressed_tokens)
        encoder = self.vision.encoder if self.vision else None
        self.runner = ModelRunner(model, choice.kernels, watermark, defaults, is_async, encoder)
        parallel.connect(rendezvous or Rendezvous(), device)
        # What loading left in the allocator would count toward the measured peak.
        torch.cuda.empty_cache()

    def _open_vision(
        self, folder: Path, config: ModelConfig, checkpoint: Checkpoint, dtype: torch.dtype
    ) -> Vision | None:
        """A model that cannot take images here still serves text."""
        if not config.spec.vision:
            return None
        try:
            return Vision(folder, config, checkpoint, dtype)
        except RefusalError as refusal:
            self.notices.append(f"This model serves text only, since {refusal}.")
            return None

    def _plan_caches(self, kv_blocks: int) -> None:
        """Where each request keeps transformers' own cache, the launcher may have planned otherwise."""
        slots = self.plan.state_slots
        if isinstance(self.model, TransformersModel) and not self.model.is_paged:
            kv_blocks = self.model.usable_blocks(kv_blocks)
            # A slot takes no memory beyond its request's tokens then, and each request has a block.
            slots = slots if slots and self.spec.state_sizes else max(1, kv_blocks)
        self.plan = replace(self.plan, kv_blocks=kv_blocks, state_slots=slots)

    @property
    def plan_digest(self) -> str:
        # Nodes may have different processors.
        plan = replace(self.plan, kernels=self.plan.kernels.partition("-")[0])
        return hashlib.sha256(repr((plan, self._config, self._kernels_signature)).encode()).hexdigest()

    @property
    def kv_bytes(self) -> int:
        return sum(cache.nbytes for cache in self._caches)

    def profile_run(self) -> None:
        """Takes as much memory as the limits let a step take. One KV block is enough for it."""
        self.model.profile_run(self.plan.max_step_tokens, self.plan.max_total_tokens)

    def resize_kv_cache(self, kv_blocks: int) -> None:
        """Before the warm-up, on the back ends that run on GPUs."""
        for cache in self._caches:
            self.kernels.resize_cache(cache, kv_blocks * len(self.cache_groups))
        self._plan_caches(kv_blocks)

    def capture_graphs(self) -> None:
        if self.plan.graph_rows:
            self.model.capture_graph(
                min(self.plan.graph_rows, self.plan.max_step_tokens), self.plan.graph_rank
            )

    def warm_up(self) -> None:
        """Profiles the limits, then takes short prompts through every kernel and collective, and a graph."""
        if self._config.survey and self.plan.kv_blocks * BLOCK_SIZE < self.plan.max_total_tokens:
            raise RefusalError(
                f"transformers' own cache has room for {self.plan.kv_blocks * BLOCK_SIZE} tokens only. "
                "Lower --max-total-tokens, or raise --max-batch-total-tokens."
            )
        self.profile_run()
        self.capture_graphs()
        longest = min(BLOCK_SIZE, self.plan.max_step_tokens, self.plan.max_total_tokens, self.spec.vocab_size)
        blocks = range(len(self.cache_groups))
        results, task = [], self.heads.tasks[0]
        for length in (longest, 1):
            row = StepRow(0, 0, list(range(length)), blocks, samples=task == "generate")
            results += self.runner.run(Step([row], [NewRequest(0, prompt_length=length, task=task)]))
        self.runner.reset()
        if any(result.failure for result in results):
            raise RefusalError(
                f"The model's output is not finite in {self.plan.dtype}. "
                "Check its weights, or use a wider --dtype."
            )

    def expand_prompt(
        self, text: str, images: Sequence[ImageFile], add_special_tokens: bool, tokenizer_file: Path | None
    ) -> tuple[list[int], list[ImageSpan]]:
        """On the first rank. Without a file, it takes the base model's tokenizer."""
        if not self.vision or not self._tokenizers:
            raise RefusalError("This model takes no images.")
        file = tokenizer_file or self._tokenizers.base.file
        return self.vision.prompts.expand(text, images, add_special_tokens, file)

    def prepare_adapter(self, handle: int, files: Path | Merge) -> LoadedAdapter:
        adapter = load_adapter(files, self.base, self.kernels, self._tokenizers)
        self.runner.add_adapter(handle, adapter)
        return adapter
