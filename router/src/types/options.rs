//! The command line. The launcher checks the user's flags and passes these on.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, ValueEnum};
use serde::{Deserialize, Serialize};

/// Graft's HTTP front end and scheduler. Start it with `graft`, which also starts the shards.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// One for each rank, in order.
    #[arg(long = "shard-socket", required = true)]
    pub shard_sockets: Vec<PathBuf>,
    /// Holds tokenizer.json and text.json, as a shard exports them.
    #[arg(long)]
    pub tokenizer_folder: PathBuf,
    #[arg(long)]
    pub model_id: String,
    #[arg(long)]
    pub model_sha: Option<String>,
    #[arg(long)]
    pub model_pipeline_tag: Option<String>,
    #[arg(long)]
    pub hostname: IpAddr,
    /// Zero takes any free port.
    #[arg(long)]
    pub port: u16,
    #[arg(long, action = ArgAction::Set)]
    pub prefix_caching: bool,
    /// While streams run, steps take only as many prompt tokens as fit into this time.
    #[arg(long = "max-token-gap-s", value_parser = timeout)]
    pub max_token_gap: Option<Duration>,
    /// How many short inputs are tokenized at once. Long ones have as many threads, and so do grammars.
    #[arg(long)]
    pub validation_workers: NonZeroUsize,
    /// Only reported by /info.
    #[arg(long)]
    pub waiting_served_ratio: f64,
    /// Only reported by /info.
    #[arg(long)]
    pub max_waiting_tokens: usize,
    /// Only reported by /info.
    #[arg(long, action = ArgAction::Set)]
    pub eager_prefill: bool,
    /// Gets a POST for each finished generation.
    #[arg(long, env = "REQUEST_LOGGER_URL", hide_env_values = true)]
    pub request_logger_url: Option<String>,
    /// Each opens the routes that list and name adapters.
    #[arg(long, env = "GRAFT_ADMIN_KEYS", hide_env_values = true, value_delimiter = '\n')]
    pub admin_keys: Vec<String>,
    /// With any, every route but the health checks needs one.
    #[arg(long, env = "GRAFT_API_KEYS", hide_env_values = true, value_delimiter = '\n')]
    pub api_keys: Vec<String>,
    /// Opens those routes to callers with no admin key.
    #[arg(long)]
    pub open_admin: Option<OpenAdmin>,
    /// Gives tenants their keys, adapters and limits, and is read again when it changes.
    #[arg(long)]
    pub tenants_file: Option<PathBuf>,
    /// How long a client may take over its headers or its body, stay idle, or not read its reply.
    #[arg(long = "client-timeout-s", default_value = "60", value_parser = timeout)]
    pub client_timeout: Duration,
    #[command(flatten)]
    pub limits: Limits,
    #[command(flatten)]
    pub adapters: AdapterOptions,
    #[command(flatten)]
    pub images: ImageOptions,
    #[command(flatten)]
    pub openai: OpenAiOptions,
    #[command(flatten)]
    pub timeouts: Timeouts,
    #[command(flatten)]
    pub speculation: Speculation,
    #[command(flatten)]
    pub cors: CorsOptions,
    #[command(flatten)]
    pub telemetry: TelemetryOptions,
}

/// Which adapters a caller with no admin key may name.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum OpenAdmin {
    AnyAdapter,
    /// Those that a request may name.
    Confined,
}

#[derive(Args, Clone, Default)]
pub struct OpenAiOptions {
    #[arg(long, default_value = "raw_logprobs")]
    pub logprobs_mode: LogprobsMode,
    #[arg(long, default_value_t = 20)]
    pub max_logprobs: u16,
    /// As JSON. With them, completions follow vLLM's defaults and not LoRAX's.
    #[arg(long, value_parser = sampling_defaults)]
    pub sampling_defaults: Option<SamplingDefaults>,
    #[arg(long, action = ArgAction::Set, default_value_t = true)]
    pub exclude_tools_when_tool_choice_none: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum LogprobsMode {
    #[default]
    RawLogprobs,
    ProcessedLogprobs,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SamplingDefaults {
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub max_new_tokens: Option<NonZeroUsize>,
}

#[derive(Args, Clone, Copy)]
pub struct Limits {
    #[arg(long)]
    pub max_concurrent_requests: usize,
    /// The base model counts as one adapter.
    #[arg(long)]
    pub max_requests_per_adapter: Option<NonZeroUsize>,
    /// How long a request may wait for its adapter and its first token.
    #[arg(long = "max-queue-time-s", value_parser = timeout)]
    pub max_queue_time: Option<Duration>,
    #[arg(long)]
    pub max_best_of: usize,
    #[arg(long)]
    pub max_stop_sequences: usize,
    #[arg(long)]
    pub max_input_length: usize,
    #[arg(long)]
    pub max_total_tokens: usize,
}

#[derive(Args)]
pub struct AdapterOptions {
    #[arg(long)]
    pub store_socket: PathBuf,
    /// On each rank.
    #[arg(long)]
    pub adapter_memory_bytes: u64,
    /// On each rank, for adapters that have left the device.
    #[arg(long, default_value_t = 0)]
    pub adapter_host_memory_bytes: u64,
    /// Maps names to adapters, and is read again when it changes.
    #[arg(long)]
    pub adapter_names_file: Option<PathBuf>,
    /// NAME=ID, loaded and named before the port opens.
    #[arg(long = "lora-module", value_parser = lora_module)]
    pub lora_modules: Vec<(String, String)>,
    /// Further names for the base model. Replies have the first.
    #[arg(long = "served-model-name")]
    pub served_model_names: Vec<String>,
    #[arg(long)]
    pub max_active_adapters: usize,
    /// How long an adapter waits for room before busy ones stop taking new requests.
    #[arg(long = "adapter-cycle-time-s", value_parser = seconds)]
    pub adapter_cycle_time: Duration,
    #[arg(long)]
    pub default_adapter_source: String,
    /// Serves the requests that name no adapter.
    #[arg(long)]
    pub default_adapter_id: Option<String>,
    /// The source of --default-adapter-id.
    #[arg(long)]
    pub startup_adapter_source: Option<String>,
    /// Loaded before the port opens, and never evicted.
    #[arg(long = "preloaded-adapter-id")]
    pub preloaded_adapter_ids: Vec<String>,
    #[arg(long)]
    pub preloaded_adapter_source: Option<String>,
    /// Whether requests may name adapters that were not loaded at the start.
    #[arg(long, action = ArgAction::Set, default_value_t = true)]
    pub dynamic_adapters: bool,
    /// Fetches the default, the preloaded and the named adapters, and no others.
    #[arg(long, env = "GRAFT_STARTUP_HUB_TOKEN", hide_env_values = true)]
    pub startup_hub_token: Option<String>,
}

#[derive(Args, Clone)]
pub struct ImageOptions {
    /// The router's own, which it empties when it starts.
    #[arg(long)]
    pub image_folder: PathBuf,
    /// In a request. With zero, the model is served as if it took none.
    #[arg(long)]
    pub max_images: usize,
    #[arg(long)]
    pub max_image_bytes: usize,
    /// For the images of all open requests together.
    #[arg(long)]
    pub image_space_bytes: usize,
}

#[derive(Args, Clone, Copy)]
pub struct Timeouts {
    /// A step that takes longer counts as stalled.
    #[arg(long = "step-timeout-s", value_parser = seconds, default_value = "120")]
    pub step: Duration,
    /// How long requests are held for lost shards.
    #[arg(long = "recovery-timeout-s", value_parser = seconds, default_value = "600")]
    pub recovery: Duration,
}

#[derive(Args, Clone, Copy, Debug)]
pub struct Speculation {
    /// The most tokens that are drafted for a request in one step.
    #[arg(long = "speculative-tokens", default_value_t = 0)]
    pub tokens: usize,
    /// With more requests running, nothing is drafted.
    #[arg(long = "speculation-max-batch-size", default_value_t = 0)]
    pub max_batch_size: usize,
}

#[derive(Args)]
pub struct CorsOptions {
    #[arg(long, default_value = "*")]
    pub cors_allow_origin: Vec<String>,
    #[arg(long, default_values = ["GET", "POST"])]
    pub cors_allow_method: Vec<String>,
    #[arg(long, default_value = "content-type")]
    pub cors_allow_header: Vec<String>,
    #[arg(long)]
    pub cors_expose_header: Vec<String>,
    #[arg(long, action = ArgAction::Set, default_value_t = false)]
    pub cors_allow_credentials: bool,
}

#[derive(Args)]
pub struct TelemetryOptions {
    #[arg(long)]
    pub json_output: bool,
    #[arg(long, env = "LOG_LEVEL", default_value = "info")]
    pub log_level: String,
    /// Adds the prompt, the output and a refusal's message to each request's log line.
    #[arg(long)]
    pub log_prompts: bool,
    /// How many adapters get series of their own.
    #[arg(long, default_value_t = 0)]
    pub adapter_metrics: usize,
    /// Whether the gateway's gauge also lists adapters that callers loaded.
    #[arg(long)]
    pub gateway_lists_all_adapters: bool,
    /// An http:// or https:// address that takes OTLP over gRPC.
    #[arg(long)]
    pub otlp_endpoint: Option<String>,
    /// Trusted in place of the system's roots.
    #[arg(long, env = "OTEL_EXPORTER_OTLP_CERTIFICATE")]
    pub otlp_certificate: Option<String>,
    #[arg(long, env = "OTEL_SERVICE_NAME")]
    pub service_name: Option<String>,
}

fn sampling_defaults(text: &str) -> serde_json::Result<SamplingDefaults> {
    serde_json::from_str(text)
}

fn lora_module(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, id)| (name.into(), id.into())).ok_or("it must be NAME=ID")
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// Anything longer than a year is a year, since the clock cannot count to every duration.
fn timeout(text: &str) -> anyhow::Result<Duration> {
    let time = seconds(text)?;
    anyhow::ensure!(!time.is_zero(), "it must be above 0");
    Ok(time.min(Duration::from_secs(365 * 24 * 3600)))
}
