//! LoRAX's routes for embeddings and for classifying tokens. `pooling` has `/classify`, which it shares.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http::errors::NativeErrorBody;
use crate::http::fields::controls::{check_entries, count, non_empty};
use crate::http::pooling::fields::{MAX_INPUTS, PoolingFields};
use crate::http::pooling::reply::Envelope;
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::http::{App, AppState};
use crate::inference::{Input, Pooled, PoolingInput, PoolingJob};
use crate::telemetry::Report;
use crate::text::Entity;
use crate::types::error::Result;
use crate::types::proto::Task;

#[derive(Deserialize, ToSchema)]
struct EmbedRequest {
    #[schema(min_length = 1)]
    inputs: String,
    /// Keeps this many of the embedding's first values.
    #[schema(minimum = 1)]
    dimensions: Option<i64>,
    #[serde(flatten)]
    shared: PoolingFields,
}

#[derive(Deserialize, ToSchema)]
struct BatchRequest {
    #[schema(min_items = 1, max_items = 2048)]
    inputs: Vec<String>,
    #[serde(flatten)]
    shared: PoolingFields,
}

#[derive(Serialize, ToSchema)]
struct EmbedResponse {
    embeddings: Vec<f32>,
}

/// Embed a text
#[utoipa::path(post, path = "/embed", tag = "Native", request_body = EmbedRequest, responses(
    (status = 200, description = "The embedding", body = EmbedResponse),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(in crate::http) async fn embed(
    State(app): AppState,
    Extension(report): ItsReport,
    body: JsonBody,
) -> Result<Response> {
    PoolingFields::check(&body)?;
    let EmbedRequest { inputs, dimensions, shared } = body.parse()?;
    let mut job = shared.into_job("inputs", &app, body)?;
    job.output.dimensions = count("dimensions", dimensions, 1..)?;
    let envelope = Envelope::new(&app, &job, [&inputs]);
    let inputs = vec![PoolingInput::One(Input::Text(non_empty("inputs", inputs)?))];
    let pooled = app.inference.pool(&[Task::Embed], inputs, job, report).await?;
    Ok(envelope.send(pooled, |_, mut pooled| EmbedResponse { embeddings: pooled.results.remove(0) }).await)
}

/// Find the entities in each of several texts
#[utoipa::path(post, path = "/classify_batch", tag = "Native", request_body = BatchRequest, responses(
    (status = 200, description = "The entities of each text", body = Vec<Vec<Entity>>),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(in crate::http) async fn classify_batch(
    State(app): AppState,
    Extension(report): ItsReport,
    body: JsonBody,
) -> Result<Response> {
    PoolingFields::check(&body)?;
    let BatchRequest { inputs, shared } = body.parse()?;
    let (envelope, pooled) =
        find_entities(&app, inputs, shared.into_job("inputs", &app, body)?, report).await?;
    Ok(envelope.send(pooled, |_, pooled| pooled.results).await)
}

pub(in crate::http) async fn find_entities(
    app: &App,
    texts: Vec<String>,
    job: PoolingJob,
    report: Report,
) -> Result<(Envelope, Pooled<Vec<Entity>>)> {
    check_entries("inputs", texts.len(), MAX_INPUTS)?;
    let texts = texts.into_iter().map(|text| non_empty("inputs", text)).collect::<Result<Vec<_>>>()?;
    Ok((Envelope::new(app, &job, &texts), app.inference.find_entities(texts, job, report).await?))
}
