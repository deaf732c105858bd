"""transformers' model behind the `Model` protocol."""

import copy
import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import BLOCK_SIZE, Adapter
from graft_server.layers.binder import Binder
from graft_server.layers.logits import LogitsHead
from graft_server.layers.vocabulary import ParallelLmHead, VocabParallelEmbedding
from graft_server.models.transformers_impl import consistency
from graft_server.models.transformers_impl.anatomy import Anatomy
from graft_server.models.transformers_impl.executor import Executor, LoadedNetwork
from graft_server.models.transformers_impl.files import ConvertedFiles
from graft_server.models.transformers_impl.kernel_weights import KernelWeights
from graft_server.models.transformers_impl.logit_transform import (
    PROBES,
    TransformedLogitsHead,
    measure_logit_transform,
)
from graft_server.models.transformers_impl.network import Network
from graft_server.models.transformers_impl.paged import PagedExecutor
from graft_server.models.transformers_impl.sequential import CacheUse, SequentialExecutor
from graft_server.models.transformers_impl.survey import Survey
from graft_server.spec.cache_groups import CacheGroup, cache_groups
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import EMBEDDING_MODULE_ID, ModelLayout

# The sequential way's blocks only count tokens.
COUNTING_GROUPS = [CacheGroup(None, ())]
EXPLANATIONS = {
    CacheUse.CHUNKS: "with transformers' own cache",
    CacheUse.SINGLE_TOKENS: "with transformers' own cache, which each chunk of a prompt fills from the start",
    CacheUse.NONE: "and all of its tokens are computed again for each new one",
}


class TransformersModel:
    is_last_stage = True

    def __init__(self, spec: ModelSpec, survey: Survey, parallel: ParallelState, dtype: torch.dtype) -> None:
        if parallel.tp_size * parallel.pp_size > 1:
            raise RefusalError(
                f"{survey.source.model_class.__name__} runs on transformers' code here, which takes one "
                "shard. Use --num-shard 1 on one node, with --quantize if the model does not fit."
            )
        self.spec, self._survey, self._dtype = spec, survey, dtype
        self._anatomy = anatomy = Anatomy(survey.source.build())
        rows, width = anatomy.model.get_submodule(anatomy.embedding).weight.shape
        self._embedding = VocabParallelEmbedding(replace(spec, vocab_size=rows, hidden_size=width), parallel)
        self.layout = layout = ModelLayout(self._embedding.table)
        self._projections = {each: layout.add(*each.slices, biased=each.biased) for each in anatomy.matrices}
        # An adapter that was trained on the body alone has names without the root.
        root = f"{anatomy.model.base_model_prefix}."
        layout.placements |= {name.removeprefix(root): each for name, each in layout.placements.items()}
        self._head = ParallelLmHead(spec, parallel, layout)
        self._limit_adapters(set(survey.read_directly))
        layout.serves_alora = bool(survey.attention_layers) or survey.reads_tokens_once
        self.cache_groups = cache_groups(spec)
        self.logits_head: LogitsHead | None = None
        self.notices: list[str] = []
        self.unpageable_because = survey.unpageable_because

    @property
    def is_paged(self) -> bool:
        return isinstance(self._executor, PagedExecutor)

    @property
    def way(self) -> str:
        return self._executor.cache_use.value if isinstance(self._executor, SequentialExecutor) else "paged"

    def other_stage_tensors(self) -> list[str]:
        return []

    def load(self, binder: Binder, max_seq_len: int, kv_blocks: int) -> None:
        spec, checkpoint = self.spec, binder.checkpoint
        self._fp8_cache = checkpoint.quantization.fp8_cache
        binder.step_tokens = max(binder.step_tokens, consistency.STEP_TOKENS)
        head_weight = self._head.load(binder, self._embedding)
        table = head_weight if spec.tie_word_embeddings else self._embedding.load(binder)
        weights = KernelWeights(binder, self._projections, self._embedding, table)
        network = Network(self._anatomy, weights)
        weights.begin(ForwardBatch.one_token_each([None] * len(PROBES)))
        transform = measure_logit_transform(network, spec.vocab_size)
        self._states = binder.buffer("hidden states", spec.hidden_size)
        self.logits_head = TransformedLogitsHead(
            transform, binder, spec, self._head, head_weight, self._states
        )
        loaded = LoadedNetwork(network, weights, self._survey.context.rope_fixed_until)
        self._executor = self._choose_executor(loaded, binder, kv_blocks)
        self._limit_adapters(network.read_directly)
        binder.weight_bytes += weights.tensor_bytes
        if isinstance(checkpoint.files, ConvertedFiles) and (unused := checkpoint.files.unused()):
            self.notices.append(
                f"{type(network.model).__name__} does not use {len(unused)} of the checkpoint's tensors, "
                f"such as {unused[0]}."
            )

    def usable_blocks(self, kv_blocks: int) -> int:
        """Fewer than were planned, if those were for paged attention and the warm-up has ruled that out."""
        layers, per_token = self._survey.attention_layers, self._survey.cache_size.per_token
        if self.is_paged or not layers:
            return kv_blocks
        planned = (
            2
            * (1 if self._fp8_cache else self._dtype.itemsize)
            * sum(each.kv_heads * each.head_size for each in layers)
        )
        return min(kv_blocks, math.floor(kv_blocks * planned / max(1, per_token)))

    def profile_run(self, tokens: int, context: int) -> None:
        """Only a GPU's memory is measured, and on a CPU this would take all layers' time."""
        if self._states.is_cpu:
            return
        block_tables = [[0] * -(-context // BLOCK_SIZE)] * len(self.cache_groups)
        batch: ForwardBatch[Adapter] = ForwardBatch()
        for first in range(0, tokens, context):
            length = min(context, tokens - first)
            batch.add_row([0] * length, context - length if self.is_paged else 0, block_tables)
        self.forward(batch)
        self.drop_state(0)
        assert self.logits_head
        self.logits_head.profile_run(tokens)

    def capture_graph(self, max_rows: int, max_rank: int) -> None:
        """transformers' code reads values on the host, which a graph cannot."""

    def forward(self, batch: ForwardBatch[Adapter]) -> None:
        self._states[: len(batch.token_ids)] = self._executor.run(batch)

    def copy_state(self, source: int, target: int) -> None:
        raise ValueError("transformers' cache objects are not copied")

    def drop_state(self, slot: int) -> None:
        self._executor.drop_state(slot)

    def hidden_states(self, start: int, end: int) -> Tensor:
        return self._states[start:end]

    def _choose_executor(self, network: LoadedNetwork, binder: Binder, kv_blocks: int) -> Executor:
        """The fastest way that gives what the model gives for a whole prompt."""
        survey, layers = self._survey, self._survey.attention_layers
        adapter = consistency.probe_adapter(
            binder.kernels, [self._projections[each] for each in self._anatomy.linears.values()]
        )
        tolerance = consistency.tolerance(self._dtype, binder.checkpoint.quantization)
        check = consistency.ConsistencyCheck(network, self.spec.vocab_size, tolerance, adapter)
        if not torch.isfinite(check.expected).all():
            raise RefusalError("The model's output is not finite. Check its weights, or use a wider --dtype.")
        if layers:
            # With a small cache of its own, which is not FP8.
            unrounded = copy.copy(binder.checkpoint)
            unrounded.quantization = replace(unrounded.quantization, fp8_cache=False)
            scratch = Binder(binder.kernels, unrounded, consistency.STEP_TOKENS)
            trial = PagedExecutor(network, scratch, layers, self.cache_groups, consistency.BLOCKS)
            if not (failure := check.failure(trial, len(self.cache_groups))):
                return PagedExecutor(network, binder, layers, self.cache_groups, kv_blocks)
            self.unpageable_because = failure
        self.cache_groups = COUNTING_GROUPS
        for use, gives_positions in itertools.product(CacheUse, (False, True)):
            executor = SequentialExecutor(network, use, gives_positions, self.spec.num_heads)
            if not (failure := check.failure(executor, 1)):
                self.layout.serves_alora = use is CacheUse.CHUNKS and survey.reads_tokens_once
                self.notices.append(
                    f"Paged attention does not fit this model, because {self.unpageable_because}. So each "
                    f"request runs alone, {EXPLANATIONS[use]}. There is no prefix cache and no speculation."
                )
                return executor
        raise RefusalError(
            f"{survey.source.model_class.__name__} cannot be served, because {failure}, even without a "
            "cache. Its tokens seem to depend on later ones. Check that config.json describes a decoder."
        )

    def _limit_adapters(self, read_directly: set[str]) -> None:
        """Marks where the kernels' form of an adapter would not do what PEFT does."""
        anatomy, layout = self._anatomy, self.layout
        assert layout.head
        matrices = anatomy.linears | anatomy.routers
        module_ids = {name: self._projections[matrix].module_id for name, matrix in matrices.items()}
        module_ids |= {anatomy.embedding: EMBEDDING_MODULE_ID, anatomy.head: layout.head.module_id}
        tied = {name.removesuffix(".weight") for group in anatomy.tied_groups for name in group}
        fixed = anatomy.shared_modules | (read_directly - anatomy.linears.keys())
        if not self._survey.adapts_embedding:
            fixed.add(anatomy.embedding)
        layout.fixed_modules |= {module_ids[name] for name in fixed & module_ids.keys()}
        # PEFT does not know that Llama 4's experts are transposed, and so lays their LoRA out otherwise.
        for experts in anatomy.experts.values():
            if experts.is_dense:
                layout.fixed_modules |= {
                    self._projections[each].module_id for each in experts.up + experts.down
                }
        layout.fixed_weights |= {module_ids[name] for name in (read_directly | tied) & matrices.keys()}
