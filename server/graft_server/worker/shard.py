"""Puts one rank together from the launcher's plan."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch

from graft_common.errors import RefusalError
from graft_server.adapters.changes import BaseModel
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.adapters.loader import load_adapter
from graft_server.adapters.merging import Merge
from graft_server.adapters.settings import with_adapter_settings
from graft_server.distributed.parallel_state import ParallelState, Rendezvous
from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.kernels.selection.selector import choose_kernels
from graft_server.layers.binder import Binder
from graft_server.layers.rope import length_regimes
from graft_server.layers.vocabulary import resolve_weight_tying
from graft_server.models.config import read_config
from graft_server.models.factory import new_model
from graft_server.platforms.device import thread_count, use_device
from graft_server.pooling.pooler import Pooler, load_pooler
from graft_server.sampling.params import Watermark
from graft_server.text.tokenizer_cache import TokenizerCache
from graft_server.weights.checkpoint import Checkpoint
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
    ) -> None:
        """The first rank gets the folder of the exported tokenizer."""
        config = read_config(folder, plan.quantize)
        self._tokenizers = (
            TokenizerCache(folder, tokenizer_folder, config.export_options) if tokenizer_folder else None
        )
        pp_rank, tp_rank = divmod(rank, len(plan.head_bounds) - 1)
        parallel = ParallelState(tp_rank, plan.head_bounds, pp_rank, plan.layer_bounds)
        self.has_results = parallel.is_last_stage and tp_rank == 0
        self.threads = thread_count(ranks_on_node)
        use_device(device)
        choice = choose_kernels(
            plan.kernels, device, getattr(torch, plan.dtype), self.threads, plan.moe_kernel
        )
        # The native kernels have their own threads, and two spinning pools ruin each other.
        torch.set_num_threads(1 if choice.kernels.name.startswith("cpu") else self.threads)

        checkpoint = Checkpoint(folder, config.quantization)
        config = replace(config, spec=resolve_weight_tying(config.spec, checkpoint))
        self.spec = config.spec
        self._config = config
        self.rope_fixed_until, self.rope_has_two_regimes = length_regimes(config.ropes)
        self.plan = replace(plan, dtype=dtype_name(choice.dtype), kernels=choice.kernels.name)
        self.notices = [*choice.notices, *config.quantization.notices]
        self.is_async = choice.kernels.is_async
        self.steps_in_flight = max(parallel.pp_size, 2 if self.is_async else 1)

        self.kernels = choice.kernels
        binder = Binder(choice.kernels, checkpoint, plan.max_step_tokens, plan.state_slots)
        self.model = model = new_model(config, parallel)
        self.base = BaseModel(plan.model_id, self.spec, model.layout, checkpoint)
        model.load(binder, plan.max_total_tokens, plan.kv_blocks)
        checkpoint.require_all_read(harmless="|".join([self.spec.names.unused, *model.other_stage_tensors()]))
        self.cache_groups = model.cache_groups
        self.weight_bytes, self._caches = binder.weight_bytes, list(binder.caches.values())
        watermark = Watermark(plan.watermark_gamma, plan.watermark_delta)
        defaults = TaskDefaults(self._pooler(folder), config.suppressed_tokens)
        self.runner = ModelRunner(model, choice.kernels, watermark, defaults)
        parallel.connect(rendezvous or Rendezvous(), device)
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

    def profile_run(self) -> None:
        """Takes as much memory as the limits let a step take. One KV block is enough for it."""
        self.model.profile_run(self.plan.max_step_tokens, self.plan.max_total_tokens)

    def resize_kv_cache(self, kv_blocks: int) -> None:
        """Before the warm-up, on the back ends that run on GPUs."""
        for cache in self._caches:
            self.kernels.resize_cache(cache, kv_blocks * len(self.cache_groups))
        self.plan = replace(self.plan, kv_blocks=kv_blocks)

    def capture_graphs(self) -> None:
        if self.plan.graph_rows:
            self.model.capture_graph(
                min(self.plan.graph_rows, self.plan.max_step_tokens), self.plan.graph_rank
            )

    def warm_up(self) -> None:
        """Profiles the limits, then takes short prompts through every kernel and collective, and a graph."""
        self.profile_run()
        self.capture_graphs()
        longest = min(BLOCK_SIZE, self.plan.max_step_tokens, self.plan.max_total_tokens, self.spec.vocab_size)
        blocks = range(len(self.cache_groups))
        results = []
        for length in (longest, 1):
            row = StepRow(0, 0, list(range(length)), blocks, samples=self.spec.task == "generate")
            results += self.runner.run(
                Step([row], [NewRequest(0, prompt_length=length, task=self.spec.task)])
            )
        self.runner.reset()
        if any(result.failure for result in results):
            raise RefusalError(
                f"The model's output is not finite in {self.plan.dtype}. "
                "Check its weights, or use a wider --dtype."
            )

    def prepare_adapter(self, handle: int, files: Path | Merge) -> LoadedAdapter:
        adapter = load_adapter(files, self.base, self.kernels)
        folder = files.folders[0] if isinstance(files, Merge) else files
        adapter = with_adapter_settings(adapter, folder, self.spec, self._tokenizers)
        self.runner.add_adapter(handle, adapter)
        return adapter
