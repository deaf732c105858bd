"""Rewrites the files of trainers that do not save through PEFT, as PEFT would have saved them."""

import re
from typing import Any

from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.spec.model import ModelSpec

Stated = dict[str, Any]
Tensors = dict[str, Tensor]

TORCHTUNE_KEY = re.compile(
    r"(?:(layers\.\d+\.)((?:attn|mlp)\.\w+)|output)\.(lora_a\.weight|lora_b\.weight|magnitude)"
)
TORCHTUNE_MODULES = {
    "attn.q_proj": "self_attn.q_proj",
    "attn.k_proj": "self_attn.k_proj",
    "attn.v_proj": "self_attn.v_proj",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w3": "mlp.up_proj",
    "mlp.w2": "mlp.down_proj",
}
TORCHTUNE_TENSORS = {
    "lora_a.weight": "lora_A.weight",
    "lora_b.weight": "lora_B.weight",
    "magnitude": "lora_magnitude_vector",
}


def as_peft(stated: Stated, tensors: Tensors, spec: ModelSpec) -> tuple[Stated, Tensors]:
    if "peft_type" not in stated and "lora_parameters" in stated:
        return _from_mlx(stated, tensors, spec)
    if tensors and all(map(TORCHTUNE_KEY.fullmatch, tensors)):
        if not spec.torchtune_interleaves:
            raise RefusalError(
                "torchtune's own files are served for Llama and Mistral only, since the order of their rows "
                "depends on the family. Use its PEFT export."
            )
        converted = dict(_from_torchtune(key, tensor, spec) for key, tensor in tensors.items())
        return {"peft_type": "LORA"} | stated | _stated_by(converted), converted
    return stated, tensors


def _stated_by(tensors: Tensors) -> Stated:
    """These trainers' configs do not select modules as PEFT's do."""
    return {"target_modules": ".*", "use_dora": any("magnitude" in key for key in tensors)}


def _from_mlx(stated: Stated, tensors: Tensors, spec: ModelSpec) -> tuple[Stated, Tensors]:
    settings = stated["lora_parameters"] if isinstance(stated["lora_parameters"], dict) else {}
    rank, scale = settings.get("rank"), settings.get("scale")
    if (
        stated.get("fine_tune_type") == "full"
        or not isinstance(rank, int)
        or not isinstance(scale, int | float)
    ):
        raise RefusalError(
            "An MLX adapter must be LoRA or DoRA, with a rank and a scale in its lora_parameters."
        )
    # Versions that wrote num_layers all ignore alpha. Earlier ones differ, and their files are alike.
    if "num_layers" not in stated and settings.get("alpha", rank) != rank:
        raise RefusalError(
            "This MLX adapter has an alpha, which mlx-lm 0.10 multiplied into the scale as alpha / rank and "
            "0.14 ignored. Set lora_parameters.scale to the scale that its version used, and remove alpha."
        )
    converted = {}
    for key, tensor in tensors.items():
        module, _, name = key.rpartition(".")
        if name in ("lora_a", "lora_b") and tensor.dim() == 2:
            converted[f"{module}.lora_{name[-1].upper()}.weight"] = tensor.T
        elif name == "m" and not module.endswith(spec.names.embedding):
            converted[f"{module}.lora_magnitude_vector"] = tensor
        else:
            raise RefusalError(
                f"MLX's {key} is not served. Fuse the adapter into its model with mlx_lm.fuse."
            )
        if module.endswith(spec.names.embedding) and spec.tie_word_embeddings:
            # MLX uses a tied embedding, LoRA and all, as the head.
            converted[f"{spec.names.head}.lora_{'B' if name == 'lora_a' else 'A'}.weight"] = tensor
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": scale * rank,
        "base_model_name_or_path": stated.get("model"),
    }
    return config | _stated_by(converted), converted


def _from_torchtune(key: str, tensor: Tensor, spec: ModelSpec) -> tuple[str, Tensor]:
    found = TORCHTUNE_KEY.fullmatch(key)
    assert found
    layer, module, name = found.groups()
    # torchtune's RoPE pairs neighbouring features, where transformers' pairs a head's two halves.
    rotated = module in ("attn.q_proj", "attn.k_proj") and name != "lora_a.weight"
    if rotated and tensor.dim() and len(tensor) % spec.head_size == 0:
        pairs = tensor.reshape(-1, spec.head_size // 2, 2, *tensor.shape[1:])
        tensor = pairs.transpose(1, 2).reshape(tensor.shape)
    renamed = f"model.{layer}{TORCHTUNE_MODULES.get(module, module)}" if layer else spec.names.head
    return f"{renamed}.{TORCHTUNE_TENSORS[name]}", tensor
