"""The heads of a checkpoint, and those that sentence-transformers' files give to it or to an adapter."""

from dataclasses import replace
from pathlib import Path

from graft_server.pooling.classifier import new_classifier, read_part, with_classes
from graft_server.pooling.config import PoolingConfig
from graft_server.pooling.modules import load_logit_score, load_pooler
from graft_server.pooling.pooler import Heads, Pooler
from graft_server.spec.classifiers import ClassifierConfig
from graft_server.spec.model import ModelSpec
from graft_server.weights.checkpoint import Checkpoint


def load_heads(spec: ModelSpec, pooling: PoolingConfig | None, folder: Path, checkpoint: Checkpoint) -> Heads:
    if head := spec.classifier(spec.task):
        config = with_score_activation(spec.classifier_config, pooling)
        parts = head.parts(spec.hidden_size, len(config.labels))
        tensors = {name: read_part(checkpoint, part, {}) for name, part in parts.items()}
        return Heads(False, {spec.task: new_classifier(head, tensors, config, spec.norm_epsilon)})
    if pooling:
        return module_heads(spec, pooling, folder)
    return embedding_heads(spec) if spec.task == "embed" else Heads()


def module_heads(spec: ModelSpec, pooling: PoolingConfig, folder: Path) -> Heads:
    """Of a body with a Pooling module, or of an LM head with a LogitScore module."""
    generates = pooling.transformer_task == "generate"
    if generates:
        pooler = load_logit_score(pooling.modules[0], spec.vocab_size)
    else:
        pooler = load_pooler(pooling, folder, spec.hidden_size)
    if not pooling.is_cross_encoder:
        return embedding_heads(spec, pooler)
    return Heads(
        generates, {"classify": with_classes(pooler, with_score_activation(ClassifierConfig(), pooling))}
    )


def embedding_heads(spec: ModelSpec, pooler: Pooler | None = None) -> Heads:
    """By default one token's state as it is: an encoder's first, as in LoRAX, or a decoder's last."""
    pooler = pooler or Pooler(("cls" if spec.is_encoder else "lasttoken",), spec.hidden_size)
    return Heads(False, {"embed": pooler, "token_embed": Pooler((), spec.hidden_size)})


def with_score_activation(config: ClassifierConfig, pooling: PoolingConfig | None) -> ClassifierConfig:
    stated = pooling.score_activation if pooling else None
    return replace(config, score_activation=stated or config.score_activation)
