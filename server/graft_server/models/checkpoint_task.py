"""What a checkpoint of a native family was made for, by its architecture and sentence-transformers' files."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from graft_common.errors import RefusalError
from graft_server.pooling.classifier_config import read_classifier_config, read_pad_token
from graft_server.pooling.config import PoolingConfig, is_cross_encoder, read_pooling_config
from graft_server.spec.classifiers import ClassifierConfig
from graft_server.spec.model import ModelSpec, TaskName, architecture_task


def with_task(spec: ModelSpec, config: Any, folder: Path) -> tuple[ModelSpec, PoolingConfig | None]:
    task = _stated_task(spec, config.architectures or [])
    # A classifier that was tuned from an embedder may still have that one's files.
    pooling = None if spec.classifier(task) and not is_cross_encoder(folder) else read_pooling_config(folder)
    task = pooling.transformer_task if pooling else task
    if task == "generate" and spec.is_encoder:
        raise RefusalError("An encoder has no next token, which LogitScore reads. Use a decoder.")
    stated = config.to_dict()
    classes = ClassifierConfig(pad_token_id=read_pad_token(stated))
    spec = replace(
        spec,
        task=task,
        classifier_config=read_classifier_config(stated, classes) if spec.classifier(task) else classes,
    )
    return spec if spec.is_encoder else _decoder(spec, config), pooling


def _stated_task(spec: ModelSpec, architectures: list[str]) -> TaskName:
    task = spec.task
    for name in reversed(architectures):
        found = architecture_task(name)
        if not found or (found == "generate" and spec.is_encoder):
            raise RefusalError(
                f"{name} is not served. Graft serves causal language models, models without a head, and "
                "classifiers of sequences or tokens."
            )
        task = found
    return task


def _decoder(spec: ModelSpec, config: Any) -> ModelSpec:
    # transformers saves a body without a head, and PEFT its adapters, under names without the root.
    names = replace(spec.names, roots=tuple(dict.fromkeys([*spec.names.roots, ""])))
    if spec.task != "generate":
        names = replace(names, unused=rf"{names.unused}|^{re.escape(names.head)}\.")
    assert spec.token_classifier
    biased = getattr(config, "token_classification_bias", True)
    return replace(spec, names=names, token_classifier=replace(spec.token_classifier, output_bias=biased))
