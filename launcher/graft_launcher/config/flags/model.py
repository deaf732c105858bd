"""Which model is served, and how it runs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from graft_common.sizes import GIB
from graft_launcher.config.flags.declaration import SIZE, Section, Switch

model = Section.MODEL.flag

DEFAULT_MODEL_ID = "mistralai/Mistral-7B-Instruct-v0.1"


@dataclass(frozen=True, repr=False)
class ExecutionFlags:
    """How this node's shards run the model."""

    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        model(
            "The weights' dtype. Default: the checkpoint's, but float16 for float32 on a GPU, "
            "and usually on a T4."
        ),
    ] = None
    quantize: Annotated[
        Literal[
            "fp8",
            "fp8-kv",
            "q8",
            "q4",
            "eetq",
            "bitsandbytes",
            "bitsandbytes-nf4",
            "bitsandbytes-fp4",
            "hqq-4bit",
            "hqq-3bit",
            "hqq-2bit",
            "gptq",
            "awq",
        ]
        | None,
        model("Quantize the layers' weights at load. A quantized checkpoint needs no flag."),
    ] = None
    model_impl: Annotated[
        Literal["auto", "native", "transformers"],
        model(
            "Whose code runs the model: Graft's own layers, or transformers' with Graft's adapters. With "
            "auto, Graft's own wherever they cover the model."
        ),
    ] = "auto"
    trust_remote_code: Annotated[
        bool, model("Let the model's repository run its own model and tokenizer code.", "--trust-remote-code")
    ] = False
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        model("Where the model runs. With auto, a GPU that is visible but unusable stops the start."),
    ] = "auto"
    kernels: Annotated[
        str, model("The kernel back end: auto, triton, cpu, a variant such as cpu-avx2, or reference.")
    ] = "auto"
    moe_kernel: Annotated[
        Literal["grouped", "stk"],
        model("The MoE kernel on the triton back end: grouped matmuls, or MegaBlocks' block-sparse ones."),
    ] = "grouped"
    num_shard: Annotated[
        int | None,
        model(
            "The number of shard processes on this node. Default: one for each entry in "
            "CUDA_VISIBLE_DEVICES, else in NVIDIA_VISIBLE_DEVICES, else 1.",
            min=1,
        ),
    ] = None
    sharded: Annotated[
        Switch | None, model("With true, require two or more shards. With false, require one.")
    ] = None


@dataclass(frozen=True, repr=False)
class ModelFlags:
    model_id: Annotated[
        str,
        model(
            "The base model: a Hub id, id@revision, a folder, s3://bucket/prefix, a GGUF file or id:Q4_K_M."
        ),
    ] = DEFAULT_MODEL_ID
    revision: Annotated[str | None, model("A branch, tag or commit of a Hub model.")] = None
    execution: ExecutionFlags = field(default_factory=ExecutionFlags)
    source: Annotated[
        Literal["hub", "local", "s3"],
        model("Where the base model is. A folder or an s3:// id works with hub too."),
    ] = "hub"
    huggingface_hub_cache: Annotated[
        Path | None, model("Where Hub models are kept. Default: huggingface_hub's own cache.")
    ] = None
    weights_cache_override: Annotated[
        Path | None, model("A folder whose safetensors files are used in place of the model's.")
    ] = None
    weight_cache: Annotated[
        Path | None,
        model(
            "Where the result of --quantize is kept for later starts. Default: graft-weights in "
            "--huggingface-hub-cache if that is set, else ~/.cache/graft/weights."
        ),
    ] = None
    weight_cache_size: Annotated[
        int, model("The most that --weight-cache keeps. Zero turns it off.", **SIZE)
    ] = 20 * GIB
    spare_shards: Annotated[
        Switch | None,
        model(
            "Keep an idle process for each shard, which shortens a restart. Default: true if the machine "
            "has 4 GiB of memory for each shard."
        ),
    ] = None
    tokenizer_config_path: Annotated[
        Path | None,
        model(
            "A tokenizer_config.json whose chat templates and special tokens replace the model's, or a "
            "chat template in a .jinja file."
        ),
    ] = None
    embedding_dim: Annotated[
        int | None,
        model(
            "Embed with the mean hidden state and the linear layer in the model's folder 2_Dense_N, where N "
            "is this number.",
            min=1,
        ),
    ] = None
    download_only: Annotated[
        bool, model("Download the model and the start-up Hub adapters, then exit.", "--download-only")
    ] = False
    dry_run: Annotated[
        bool,
        model(
            "Print the memory plan for the weights, KV cache and adapters, without loading the model.",
            "--dry-run",
        ),
    ] = False
    device_memory: Annotated[
        int | None,
        model("With --dry-run: plan for GPUs with this much free memory each, such as 24GiB.", **SIZE),
    ] = None
