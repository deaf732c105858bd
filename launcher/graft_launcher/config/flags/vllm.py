"""The flags of `vllm serve` that Graft has under another name, does not need, or refuses."""

# By vLLM's names. Each takes one value, which Graft's flag takes as it is.
RENAMED = {
    "--host": "--hostname",
    "--download-dir": "--huggingface-hub-cache",
    "--gpu-memory-utilization": "--cuda-memory-fraction",
    "--max-num-batched-tokens": "--max-step-tokens",
    "--otlp-traces-endpoint": "--otlp-endpoint",
}
# Each takes no value.
SWITCHES = {
    "--language-model-only": ["--max-images=0"],
    "--enforce-eager": ["--eager"],
    "--enable-prefix-caching": ["--prefix-caching=true"],
    "--no-enable-prefix-caching": ["--prefix-caching=false"],
    "--exclude-tools-when-tool-choice-none": ["--exclude-tools-when-tool-choice-none=true"],
    # These are always so.
    "--enable-lora": [],
    "--enable-auto-tool-choice": [],
    "--enable-chunked-prefill": [],
    "--enable-prompt-tokens-details": [],
    "--enable-scale-out": [],
    "--async-scheduling": [],
}

_ANY_MIX = "Any number of adapters of any rank share a batch; see --adapter-memory."
_FROM_TEMPLATE = "The format is found from the chat template."
_ONE_LINE = "Each request logs one line, without its text; see LOG_LEVEL and --log-prompts."
# With the notice that each gets.
UNNEEDED = {
    "--max-loras": _ANY_MIX,
    "--max-cpu-loras": _ANY_MIX,
    "--max-lora-rank": _ANY_MIX,
    "--lora-dtype": "Adapters keep their own precision.",
    "--max-num-seqs": "A step takes as many requests as fit; see --max-concurrent-requests.",
    "--tool-call-parser": _FROM_TEMPLATE,
    "--reasoning-parser": _FROM_TEMPLATE,
    "--seed": "A request without a seed of its own gets a random one.",
    "--swap-space": "A preempted request is computed again.",
    "--block-size": "A block has 16 tokens.",
    "--load-format": "The format is found from the model's files.",
    "--runner": "The task comes with each request.",
    "--task": "The task comes with each request.",
    "--distributed-executor-backend": "Each shard is a process; see --nnodes.",
    "--uvicorn-log-level": _ONE_LINE,
}
UNNEEDED_SWITCHES = {
    "--fully-sharded-loras": "Adapters are split as the model is.",
    "--disable-log-requests": _ONE_LINE,
    "--enable-log-requests": _ONE_LINE,
    "--disable-log-stats": "Statistics are only in /metrics.",
}

_NO_TLS = "Graft serves plain HTTP: put a proxy in front of it for TLS."
_OWN_COPY = "Serve a folder with the model's files as you want them."
# With the way out. Ignoring any of them would change an answer, or expose the server.
REFUSED = {
    "--ssl-keyfile": _NO_TLS,
    "--ssl-certfile": _NO_TLS,
    "--tokenizer": _OWN_COPY,
    "--hf-overrides": _OWN_COPY,
    "--rope-scaling": "Set ROPE_SCALING and ROPE_FACTOR, or change the model's config.json.",
    "--allowed-media-domains": "Name addresses with --image-network, and add --image-urls none.",
    "--allowed-local-media-path": "Graft reads no local images: send them as data: URLs.",
    "--mm-processor-kwargs": _OWN_COPY,
    "--config": "Give the flags on the command line, or as environment variables.",
}

DTYPES = {"auto": None, "half": "float16", "float": "float32"}
# None stands for a format that a checkpoint declares itself.
QUANTIZATIONS: dict[str, str | None] = {
    "bitsandbytes": "bitsandbytes-nf4",
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    **dict.fromkeys(("compressed-tensors", "modelopt", "mxfp4", "gguf", "None")),
}
