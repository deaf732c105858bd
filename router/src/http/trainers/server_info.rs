//! The server's settings, under vLLM's names for them.

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use crate::http::AppState;
use crate::shards::Shards;
use crate::types::options::Options;

/// Only an adapter's size is limited, but clients compare their rank with a number.
const MAX_LORA_RANK: u32 = 1 << 16;

pub(in crate::http) fn describe(options: &Options, shards: &Shards, served_name: &str) -> Value {
    json!({"vllm_config": {
        "model_config": {
            "model": options.model_id,
            "served_model_name": served_name,
            "revision": options.model_sha,
            "dtype": format!("torch.{}", shards.plan.dtype),
            "max_model_len": options.limits.max_total_tokens,
            "logprobs_mode": options.openai.logprobs_mode,
            "max_logprobs": options.openai.max_logprobs,
        },
        "parallel_config": {
            "data_parallel_size": 1,
            "pipeline_parallel_size": shards.stages(),
            "tensor_parallel_size": options.shard_sockets.len() / shards.stages(),
        },
        "cache_config": {"enable_prefix_caching": options.prefix_caching},
        "lora_config": {"max_lora_rank": MAX_LORA_RANK, "max_loras": options.adapters.max_active_adapters},
    }})
}

/// The settings that trainers check, as vLLM gives them
#[utoipa::path(get, path = "/server_info", tag = "Status", responses(
    (status = 200, description = "They are in `vllm_config`", body = Object),
))]
pub(in crate::http) async fn server_info(State(app): AppState) -> Json<Value> {
    Json(app.server_info.clone())
}

/// Graft's version
#[utoipa::path(get, path = "/version", tag = "Status", responses(
    (status = 200, description = "It is in `version`", body = Object),
))]
pub(in crate::http) async fn version() -> Json<Value> {
    Json(json!({"version": env!("CARGO_PKG_VERSION")}))
}
