"""What an adapter's folder says about inference, beside its weights."""

from dataclasses import replace
from pathlib import Path

from graft_common.errors import RefusalError
from graft_server.adapters.loaded import LoadedAdapter
from graft_server.pooling.config import MODULES, read_embedding_config
from graft_server.pooling.pooler import load_pooler
from graft_server.spec.model import ModelSpec
from graft_server.text.adapter_tokenizer import read_adapter_tokenizer
from graft_server.text.generation_config import read_suppressed_tokens
from graft_server.text.tokenizer_cache import TokenizerCache


def with_adapter_settings(
    adapter: LoadedAdapter, folder: Path, spec: ModelSpec, tokenizers: TokenizerCache | None
) -> LoadedAdapter:
    """Only rank 0 has the tokenizers."""
    if spec.task != "embed" and (folder / MODULES).exists():
        raise RefusalError(
            f"Its {MODULES} makes it a sentence-transformers adapter, and this model does not embed. "
            "Serve it on an encoder that does."
        )
    if spec.task == "generate":
        adapter = replace(adapter, suppressed_tokens=read_suppressed_tokens(folder, adapter.vocab_size))
    embedding = read_embedding_config(folder)
    if tokenizers:
        own_input = embedding.input if embedding else None
        adapter = replace(
            adapter, text=read_adapter_tokenizer(folder, adapter.vocab_size, tokenizers, own_input)
        )
    if embedding:
        prompt_tokens = adapter.text.prompt_tokens if adapter.text else 0
        adapter = replace(adapter, pooler=load_pooler(embedding, folder, spec.hidden_size, prompt_tokens))
    return adapter
