"""The tensors of a GGUF file, under transformers' names and as they were before llama.cpp converted them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_common.gguf.header import ROPE_FACTORS, TensorInfo, read_file_header
from graft_common.gguf.names import transformers_name

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def gguf_listing(parts: Sequence[Path]) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """A quantized tensor comes as each row's bytes, and its name ends in its type: `weight.Q4_K`."""
    headers = {part: read_file_header(part) for part in parts}
    metadata = headers[parts[0]].metadata
    for part, header in headers.items():
        for stored_name, tensor in header.tensors.items():
            if stored_name == ROPE_FACTORS:
                continue
            name = transformers_name(metadata["general.architecture"], stored_name)
            name += "" if tensor.type in DTYPES else f".{tensor.type}"
            if "{expert}" not in name:
                yield name, partial(_read_as_trained, part, tensor, stored_name, metadata)
                continue
            first = replace(tensor, shape=tensor.shape[1:])
            for expert in range(tensor.shape[0]):
                own = replace(first, offset=first.offset + expert * first.nbytes)
                yield name.format(expert=expert), partial(_read, part, own)


def _read(file: Path, tensor: TensorInfo) -> Tensor:
    """Each tensor has a mapping of its own, so its pages leave with it."""
    data = torch.from_numpy(np.memmap(file, np.uint8, "c", tensor.offset, (tensor.nbytes,)))
    return data.view(DTYPES.get(tensor.type, torch.uint8)).view(*tensor.shape[:-1], -1)


def _read_as_trained(file: Path, tensor: TensorInfo, name: str, metadata: Mapping[str, Any]) -> Tensor:
    values, architecture, module = _read(file, tensor), metadata["general.architecture"], name.split(".")[-2]
    if architecture == "gemma3" and module.endswith("norm"):
        return values.float() - 1
    if architecture == "llama" and module in ("attn_q", "attn_k"):
        heads = metadata["llama.attention.head_count"]
        if module == "attn_k":
            heads = metadata.get("llama.attention.head_count_kv", heads)
        if len(values) % (2 * heads):
            raise RefusalError(f"{name} does not fit the GGUF file's {heads} heads. Convert the model again.")
        # llama.cpp rotates neighbouring features, and transformers the two halves of a head.
        return torch.unflatten(values, 0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    return values
