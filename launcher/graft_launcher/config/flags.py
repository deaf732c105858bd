"""Every launcher flag. `--help`, the environment variables and docs/flags.md all come from here."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from graft_common.sizes import parse_size
from graft_store import settings as store
from graft_store.settings import Source

DEFAULT_MODEL_ID = "mistralai/Mistral-7B-Instruct-v0.1"

# LoRAX's three-state flags take a value: `--sharded true`.
Switch = Literal["true", "false"]


class Group(StrEnum):
    """A flag's section in the help. In the last two, its help text is also its notice or refusal."""

    MODEL = "Model"
    SERVER = "Server"
    ADAPTERS = "Adapters"
    LIMITS = "Request limits"
    MEMORY = "Batching and memory"
    NODES = "Across nodes"
    TELEMETRY = "Telemetry"
    CORS = "CORS"
    NO_EFFECT = "Accepted from LoRAX, with a notice and no effect"
    REFUSED = "Refused, since ignoring them would mislead"

    def flag(self, help_text: str, *names: str, **settings: Any) -> Any:
        return typer.Option(
            *names,
            help=help_text,
            rich_help_panel=self.value,
            case_sensitive=False,
            show_envvar=False,
            **settings,
        )


model, server, adapters, limits, memory, nodes, telemetry, cors, no_effect, refused = (
    group.flag for group in Group
)

SIZE = {"parser": parse_size, "metavar": "SIZE"}

NO_ADMISSION_DELAY = "Waiting prompts join every step that has room, after the decoding rows."
PRIVATE_LINKS = "The processes meet in a private temporary folder, so two servers never collide."
NO_TUNNEL = "Graft opens no tunnel; run ngrok beside it."


@dataclass(frozen=True, repr=False)  # Some values are secrets.
class Flags:
    model_id: Annotated[
        str, model("The base model: a Hub id, id@revision, a folder or s3://bucket/prefix.")
    ] = DEFAULT_MODEL_ID
    revision: Annotated[str | None, model("A branch, tag or commit of a Hub model.")] = None
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        model("The weights' type. Default: the checkpoint's, but float16 for float32 on a GPU."),
    ] = None
    quantize: Annotated[
        Literal[
            "fp8",
            "fp8-kv",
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
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        model("Where the model runs. With auto, a GPU that is visible but unusable stops the start."),
    ] = "auto"
    kernels: Annotated[
        str, model("The back end: auto, triton, cpu, a variant such as cpu-avx2, or reference.")
    ] = "auto"
    moe_kernel: Annotated[
        Literal["grouped", "stk"],
        model("Experts on the triton back end: grouped products, or MegaBlocks' block-sparse ones."),
    ] = "grouped"
    num_shard: Annotated[
        int | None,
        model(
            "Processes on this node. Default: the entries in CUDA_VISIBLE_DEVICES, else in "
            "NVIDIA_VISIBLE_DEVICES, else 1.",
            min=1,
        ),
    ] = None
    sharded: Annotated[Switch | None, model("Insist on two or more shards, or on one.")] = None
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
    tokenizer_config_path: Annotated[
        Path | None,
        model("A tokenizer_config.json whose chat templates and special tokens replace the model's."),
    ] = None
    trust_remote_code: Annotated[
        bool, model("Let the model's repository run its own tokenizer code.", "--trust-remote-code")
    ] = False
    download_only: Annotated[
        bool, model("Download the model and the start-up Hub adapters, then exit.", "--download-only")
    ] = False
    dry_run: Annotated[
        bool,
        model("Print how the model, the KV pool and adapters would fit, from its config alone.", "--dry-run"),
    ] = False
    device_memory: Annotated[
        int | None,
        model("With --dry-run: plan for GPUs with this much free memory each, such as 24GiB.", **SIZE),
    ] = None

    hostname: Annotated[
        str,
        server(
            "The address to listen on, or a name for it. Containers set HOSTNAME for themselves, so there "
            "only an address or localhost counts."
        ),
    ] = "0.0.0.0"
    port: Annotated[
        int, server("The port to listen on; 0 takes a free one.", "--port", "-p", min=0, max=65535)
    ] = 3000
    api_key: Annotated[
        list[str] | None,
        server(
            "Callers must send one of these as a bearer token, except to health checks. API_KEY is safer."
        ),
    ] = None
    step_timeout_s: Annotated[
        float, server("A step that takes longer counts as stalled, and the shards are restarted.", min=0.1)
    ] = 120
    recovery_timeout_s: Annotated[
        float, server("How long requests are held, and /health stays 200, while shards restart.", min=0)
    ] = 600
    validation_workers: Annotated[int, server("Threads that tokenize requests.", min=1)] = 2
    watermark_gamma: Annotated[
        float, server("The share of the vocabulary that a watermark favours.", min=0, max=1)
    ] = 0.5
    watermark_delta: Annotated[
        float, server("What a watermark adds to the logits that it favours.", min=0)
    ] = 2.0
    env: Annotated[
        bool, server("Print what a bug report needs. Exits unless a model is named too.", "--env", "-e")
    ] = False
    version: Annotated[bool, server("Print the version and exit.", "--version", "-V")] = False

    adapter_id: Annotated[str | None, adapters("The adapter for requests that name none.")] = None
    adapter_source: Annotated[Source, adapters("Where --adapter-id is.")] = "hub"
    merge_adapter_weights: Annotated[
        bool,
        adapters(
            "Answer every request with --adapter-id, and refuse other adapters.", "--merge-adapter-weights"
        ),
    ] = False
    default_adapter_source: Annotated[
        Source | None, adapters("The source for requests that name none. Default: --adapter-source.")
    ] = None
    preloaded_adapter_ids: Annotated[
        list[str] | None, adapters("An adapter to load at start and never evict.")
    ] = None
    preloaded_adapter_source: Annotated[
        Source | None, adapters("Where the preloaded adapters are. Default: --adapter-source.")
    ] = None
    dynamic_adapters: Annotated[
        Switch | None,
        adapters("Load adapters when requests name them. Default: true, unless some are preloaded."),
    ] = None
    max_active_adapters: Annotated[int, adapters("The most adapters in memory at once.", min=1)] = 1024
    adapter_cycle_time_s: Annotated[
        float, adapters("Seconds that an adapter waits for room before busy ones must give way.", min=0)
    ] = 2
    adapter_memory_fraction: Annotated[
        float | None, adapters("The share of free memory that adapters may fill. Default: 0.1.", min=0, max=1)
    ] = None
    adapter_memory: Annotated[
        int | None, adapters("Device memory for adapters, over all shards, in place of a share.", **SIZE)
    ] = None
    adapter_host_memory: Annotated[
        int | None,
        adapters(
            "Host memory for adapters that have left the device, over all shards. Default: none on a CPU, "
            "a fifth of the host's on a GPU.",
            **SIZE,
        ),
    ] = None
    adapter_disk: Annotated[int, adapters("Disk space for copies of adapters.", **SIZE)] = (
        store.DEFAULT_DISK_BYTES
    )
    adapter_max_size: Annotated[int, adapters("The most that one adapter's files may hold.", **SIZE)] = (
        store.DEFAULT_MAX_ADAPTER_BYTES
    )
    adapter_cache: Annotated[
        Path | None,
        adapters(
            "Where copies of adapters are kept. Default: graft-adapters in --huggingface-hub-cache if "
            "that is set, else ~/.cache/graft/adapters."
        ),
    ] = None
    adapter_root: Annotated[
        list[Path] | None,
        adapters(
            "A folder whose adapters callers may name; / allows all. Default: the working folder and the "
            "Hub cache."
        ),
    ] = None
    adapter_bucket: Annotated[
        list[str] | None,
        adapters(
            "An S3 bucket, or bucket/prefix, whose adapters callers may name. Default: "
            "PREDIBASE_MODEL_BUCKET, and those of the adapters loaded at start."
        ),
    ] = None
    adapter_recheck_s: Annotated[
        float,
        adapters(
            "Seconds for which a caller's access to a remote adapter, and its version, are remembered.", min=0
        ),
    ] = store.DEFAULT_RECHECK_SECONDS
    adapter_grace_s: Annotated[
        float,
        adapters("Further seconds for which callers keep a cached adapter while its source is down.", min=0),
    ] = store.DEFAULT_GRACE_SECONDS
    adapter_timeout_s: Annotated[
        float, adapters("Seconds that an adapter's download or copy may take.", min=1)
    ] = store.DEFAULT_TIMEOUT_SECONDS
    adapter_names: Annotated[
        Path | None, adapters("A JSON file of adapters' names and versions, read again when it changes.")
    ] = None
    admin_key: Annotated[
        list[str] | None, adapters("A bearer token for the routes that list, load and unload adapters.")
    ] = None
    predibase_api_token: Annotated[str | None, adapters("The token for pbase requests that bring none.")] = (
        None
    )

    max_input_length: Annotated[
        int | None,
        limits(
            "The longest prompt, in tokens. Default: one less than --max-total-tokens; for an encoder, "
            "its context.",
            min=1,
        ),
    ] = None
    max_total_tokens: Annotated[
        int | None,
        limits(
            "The longest prompt and answer together. Default: the lesser of 4096 and the model's context.",
            min=2,
        ),
    ] = None
    max_concurrent_requests: Annotated[int, limits("Requests beyond this many get status 429.", min=1)] = 1024
    max_requests_per_adapter: Annotated[
        int | None,
        limits("An adapter's requests beyond this many get status 429. The base model counts as one.", min=1),
    ] = None
    max_queue_time_s: Annotated[
        float | None,
        limits("A request that has waited this long for its first token gets status 429.", min=0.001),
    ] = None
    client_timeout_s: Annotated[
        float,
        limits("A connection that is idle, or too slow to send or to read, is closed after this.", min=0.1),
    ] = 60
    max_best_of: Annotated[int, limits("The largest best_of in a request.", min=1)] = 2
    max_stop_sequences: Annotated[int, limits("The most stop sequences in a request.", min=0)] = 64

    max_step_tokens: Annotated[
        int | None,
        memory(
            "The most tokens in one step; longer prompts run in chunks. Default: 512 on a CPU, "
            "4096 on a GPU.",
            min=1,
        ),
    ] = None
    max_batch_prefill_tokens: Annotated[int | None, memory("A ceiling on --max-step-tokens.", min=1)] = None
    max_token_gap_s: Annotated[
        float | None,
        memory(
            "While answers are being written, a step takes only the prompt tokens that fit into this time.",
            min=0.001,
        ),
    ] = None
    speculative_tokens: Annotated[
        int, memory("Guess up to this many tokens a step from earlier text. Answers do not change.", min=0)
    ] = 0
    speculation_max_batch_size: Annotated[
        int, memory("With more requests running, nothing is guessed.", min=0)
    ] = 32
    max_batch_total_tokens: Annotated[
        int | None,
        memory(
            "The size of the KV pool in tokens, lowered if it does not fit. Default: set by "
            "--memory-wiggle-room, and at most 4 GiB on a CPU unless one sequence needs more.",
            min=1,
        ),
    ] = None
    prefix_caching: Annotated[Switch, memory("Reuse the KV of prompts that begin alike.")] = "true"
    memory_wiggle_room: Annotated[
        float | None,
        memory(
            "The KV pool's share of the memory that weights and adapters leave. Default: 0.5 on a CPU, "
            "0.9 on "
            "a GPU.",
            min=0,
            max=1,
        ),
    ] = None
    cuda_memory_fraction: Annotated[
        float | None, memory("The share of each GPU's free memory to use. Default: all.", min=0, max=1)
    ] = None
    compile: Annotated[
        bool, memory("Replay decoding steps as CUDA graphs, which is the default on a GPU.", "--compile")
    ] = False
    eager: Annotated[bool, memory("Launch every kernel anew, with no CUDA graphs.", "--eager")] = False
    compile_max_batch_size: Annotated[
        int, memory("Decoding steps with more requests run without a graph.", min=1)
    ] = 128
    compile_max_rank: Annotated[
        int, memory("Decoding steps with an adapter of a higher rank run without a graph.", min=1)
    ] = 256

    nnodes: Annotated[int, nodes("How many machines serve the model together.", min=1)] = 1
    node_rank: Annotated[
        int, nodes("Which of them this is. Node 0 plans, and takes the requests.", min=0)
    ] = 0
    master_addr: Annotated[str | None, nodes("The address or name of node 0.")] = None
    master_port: Annotated[int, nodes("Where node 0 listens for the others.", min=1, max=65535)] = 29500
    node_secret: Annotated[
        str | None, nodes("The same 16 or more characters on every node. NODE_SECRET is safer.")
    ] = None
    pipeline_stages: Annotated[
        int | None,
        nodes(
            "Groups of shards that take the layers in turn. Each splits its layers. Default: --nnodes.",
            min=1,
        ),
    ] = None

    json_output: Annotated[bool, telemetry("Write logs as JSON lines.", "--json-output")] = False
    log_prompts: Annotated[
        bool,
        telemetry("Add the prompt, the output and a refusal's message to a request's line.", "--log-prompts"),
    ] = False
    otlp_endpoint: Annotated[
        str | None,
        telemetry("Send traces to this collector, by OTLP over gRPC: HOST:4317, or https://HOST:4317."),
    ] = None
    adapter_metrics: Annotated[
        int, telemetry("Give this many adapters series of their own in /metrics, under their ids.", min=0)
    ] = 0
    gateway_adapters: Annotated[
        Literal["public", "all"],
        telemetry("What vllm:lora_requests_info lists: the adapters in /v1/models, or callers' own too."),
    ] = "public"

    cors_allow_origin: Annotated[list[str] | None, cors("An allowed origin. Default: any.")] = None
    cors_allow_method: Annotated[list[str] | None, cors("An allowed method. Default: GET and POST.")] = None
    cors_allow_header: Annotated[
        list[str] | None, cors("An allowed request header. Default: content-type.")
    ] = None
    cors_expose_header: Annotated[list[str] | None, cors("A response header that scripts may read.")] = None
    cors_allow_credentials: Annotated[
        Switch | None, cors("Allow requests with credentials. Default: false.")
    ] = None

    backend: Annotated[
        Literal["fa2", "flashinfer"] | None,
        no_effect("Attention runs on Graft's own kernels; see --kernels."),
    ] = None
    disable_custom_kernels: Annotated[
        bool, no_effect("For plain torch operations, use --kernels reference.", "--disable-custom-kernels")
    ] = False
    disable_sgmv: Annotated[
        bool, no_effect("Adapters run on Graft's own kernels; see --kernels.", "--disable-sgmv")
    ] = False
    compile_batch_size: Annotated[int | None, no_effect("Graphs of all sizes are captured at start.")] = None
    chunked_prefill: Annotated[
        Switch | None, no_effect("Long prompts always run in chunks; see --max-step-tokens.")
    ] = None
    eager_prefill: Annotated[Switch | None, no_effect(NO_ADMISSION_DELAY)] = None
    waiting_served_ratio: Annotated[float | None, no_effect(NO_ADMISSION_DELAY, min=0)] = None
    max_waiting_tokens: Annotated[int | None, no_effect(NO_ADMISSION_DELAY, min=0)] = None
    shard_uds_path: Annotated[str | None, no_effect(PRIVATE_LINKS)] = None
    ngrok_authtoken: Annotated[str | None, no_effect(NO_TUNNEL)] = None
    ngrok_edge: Annotated[str | None, no_effect(NO_TUNNEL)] = None

    embedding_dim: Annotated[
        int | None,
        refused("Qwen2 embedders are not served yet; use a BERT or XLM-RoBERTa model without this flag."),
    ] = None
    ngrok: Annotated[bool, refused(NO_TUNNEL, "--ngrok")] = False


def startup_adapters(flags: Flags) -> list[tuple[str, str]]:
    """The source and the id of each."""
    source = flags.preloaded_adapter_source or flags.adapter_source
    preloaded = [(source, adapter_id) for adapter_id in flags.preloaded_adapter_ids or ()]
    return [(flags.adapter_source, flags.adapter_id), *preloaded] if flags.adapter_id else [*preloaded]


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def help_of_group(group: Group) -> dict[str, str]:
    """The help text of each of a group's flags, by field name."""
    options = {field: annotation.__metadata__[0] for field, annotation in Flags.__annotations__.items()}
    return {field: option.help for field, option in options.items() if option.rich_help_panel == group}
