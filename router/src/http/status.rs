//! What the server is, and how it is doing.

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::errors::NativeErrorBody;
use super::{App, AppState};
use crate::inference::Inference;
use crate::scheduler::{Event, Request};
use crate::shards::{Phase, Shards};
use crate::telemetry::Span;
use crate::telemetry::metrics::{Snapshot, families};
use crate::types::error::{ErrorKind, Result};
use crate::types::options::Options;

#[derive(Serialize, ToSchema)]
pub struct Info {
    pub model_id: String,
    model_sha: Option<String>,
    #[schema(example = "torch.bfloat16")]
    model_dtype: String,
    model_device_type: String,
    model_pipeline_tag: Option<String>,
    /// Whose code runs the model: `native` or `transformers`.
    #[schema(example = "native")]
    model_impl: String,
    /// The base model's. An adapter may have others.
    #[schema(example = json!(["generate"]))]
    tasks: Vec<&'static str>,
    /// The back end, with its variant.
    #[schema(example = "cpu-avx2")]
    kernels: String,
    /// Why a faster back end or the wanted type is not used, a line each.
    notices: Vec<String>,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    max_input_length: usize,
    max_total_tokens: usize,
    /// In a request. Zero if the model takes none.
    max_images: usize,
    waiting_served_ratio: f64,
    /// The size of the KV cache.
    max_batch_total_tokens: usize,
    max_waiting_tokens: usize,
    validation_workers: usize,
    eager_prefill: bool,
    version: &'static str,
    /// `GIT_SHA` when the router was built.
    sha: Option<&'static str>,
    /// `DOCKER_LABEL` when the router was built.
    docker_label: Option<&'static str>,
    request_logger_url: Option<String>,
}

impl Info {
    pub fn new(options: &Options, shards: &Shards, inference: &Inference) -> Self {
        Self {
            model_id: options.model_id.clone(),
            model_sha: options.model_sha.clone(),
            model_dtype: format!("torch.{}", shards.plan.dtype),
            model_device_type: shards.state.device_type.clone(),
            model_pipeline_tag: options.model_pipeline_tag.clone(),
            model_impl: shards.plan.model_impl.clone(),
            tasks: inference.heads.iter().map(|head| head.task().name()).collect(),
            kernels: shards.plan.kernels.clone(),
            notices: shards.state.notices.clone(),
            max_concurrent_requests: options.limits.max_concurrent_requests,
            max_best_of: options.limits.max_best_of,
            max_stop_sequences: options.limits.max_stop_sequences,
            max_input_length: options.limits.max_input_length,
            max_total_tokens: options.limits.max_total_tokens,
            max_images: inference.images.as_ref().map_or(0, |images| images.limits.max_images),
            waiting_served_ratio: options.waiting_served_ratio,
            max_batch_total_tokens: shards.token_capacity(),
            max_waiting_tokens: options.max_waiting_tokens,
            validation_workers: options.validation_workers.get(),
            eager_prefill: options.eager_prefill,
            version: env!("CARGO_PKG_VERSION"),
            sha: option_env!("GIT_SHA"),
            docker_label: option_env!("DOCKER_LABEL"),
            request_logger_url: inference.request_log.as_ref().map(|log| log.public_url()),
        }
    }
}

/// The model and the limits
#[utoipa::path(get, path = "/info", tag = "Status", responses(
    (status = 200, description = "The server's settings", body = Info),
))]
pub(super) async fn info(State(app): AppState) -> Response {
    Json(&app.info).into_response()
}

/// Whether the server is alive
#[utoipa::path(get, path = "/health", tag = "Status", responses(
    (status = 200, description = "It is"),
    (status = 503, description = "A recovery is past its deadline", body = NativeErrorBody),
))]
pub(super) async fn health(State(app): AppState) -> Result<()> {
    match app.inference.engine.phase() {
        Phase::Overdue => Err(ErrorKind::Unhealthy.because("the shards were lost, and are not back in time")),
        Phase::Ready | Phase::Silent | Phase::Recovering => Ok(()),
    }
}

/// SageMaker's name for `/health`
#[utoipa::path(get, path = "/ping", tag = "Status", responses(
    (status = 200, description = "The server is alive"),
    (status = 503, description = "A recovery is past its deadline", body = NativeErrorBody),
))]
pub(super) async fn ping(app: AppState) -> Result<()> {
    health(app).await
}

/// Whether any request can run now
#[utoipa::path(get, path = "/ready", tag = "Status", responses(
    (status = 200, description = "It can"),
    (status = 503, description = "A shard or the store is late or restarting", body = NativeErrorBody),
))]
pub(super) async fn ready(State(app): AppState) -> Result<()> {
    readiness(&app)
}

fn readiness(app: &App) -> Result<()> {
    match app.inference.engine.phase() {
        Phase::Ready if app.inference.adapters.store.is_silent() => {
            Err(ErrorKind::Unhealthy.because("the store of adapters does not answer"))
        }
        Phase::Ready => Ok(()),
        Phase::Silent => Err(ErrorKind::Unhealthy.because("a shard does not answer")),
        Phase::Recovering | Phase::Overdue => Err(ErrorKind::Unhealthy.because("the shards are restarting")),
    }
}

/// Run one token through the model
#[utoipa::path(get, path = "/startup", tag = "Status", responses(
    (status = 200, description = "It worked"),
    (status = 500, description = "It failed", body = NativeErrorBody),
))]
pub(super) async fn startup(State(app): AppState) -> Response {
    let probe = Request {
        task: app.inference.heads[0].task(),
        prompt: vec![0],
        max_new_tokens: 1,
        ..Request::default()
    };
    let mut submission = app.inference.engine.submit(vec![(probe, None)], &Span::default());
    let error = match submission.next().await.map(|update| update.event) {
        Some(Event::Failed(cause)) => ErrorKind::Generation.because(cause),
        Some(_) => return StatusCode::OK.into_response(),
        None => ErrorKind::Incomplete.because("a shard was lost"),
    };
    (StatusCode::INTERNAL_SERVER_ERROR, error).into_response()
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "Status",
    params(("format" = Option<String>, Query, description = "`json` is like `Accept: application/json`")),
    responses((status = 200, description = "The metrics",
        content((String = "text/plain"), (Object = "application/json")))),
)]
pub(super) async fn metrics(State(app): AppState, RawQuery(query): RawQuery, headers: HeaderMap) -> Response {
    let accepted = headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or("");
    let asks_for_json = query.is_some_and(|query| query.split('&').any(|pair| pair == "format=json"));
    let Ok(text) = app.metrics.scrape(snapshot(&app).await).await else {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    };
    if asks_for_json || accepted.contains("application/json") {
        Json(families(&text)).into_response()
    } else {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response()
    }
}

async fn snapshot(app: &App) -> Snapshot {
    let Inference { adapters, engine, .. } = &app.inference;
    let in_memory = adapters.in_memory().await;
    let resident = || in_memory.iter().filter(|adapter| adapter.place == "device");
    let (mut resident_ids, mut waiting) =
        (adapters.public_ids_of(resident()), adapters.waiting.by_id().clone());
    let waiting_for_adapter = waiting.values().sum();
    if app.gateway_lists_all_adapters {
        resident_ids.extend(resident().map(|adapter| adapter.id.clone()));
    } else {
        let public_ids = adapters.public_ids();
        waiting.retain(|id, _| public_ids.contains(id));
    }
    Snapshot {
        is_ready: readiness(app).is_ok(),
        load: engine.load(),
        tiers: adapters.budget.tiers(&in_memory),
        waiting_for_adapter,
        awaited_ids: waiting.into_keys().filter(|id| !resident_ids.contains(id)).collect(),
        resident_ids,
    }
}
