//! LoRAX's routes for embeddings and for classifying tokens.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::adapters::AdapterChoice;
use crate::http::errors::NativeErrorBody;
use crate::http::fields::adapter::AdapterFields;
use crate::http::fields::controls::{check_entries, non_empty};
use crate::http::replies::{self, Headers};
use crate::http::server::body::JsonBody;
use crate::http::server::caller::Caller;
use crate::http::server::reports::ItsReport;
use crate::http::{App, AppState};
use crate::inference::Input;
use crate::telemetry::Report;
use crate::text::Entity;
use crate::types::error::Result;

pub const MAX_INPUTS: usize = 2048;

#[derive(Deserialize, ToSchema)]
struct EncodeRequest {
    #[schema(min_length = 1)]
    inputs: String,
    parameters: Option<AdapterFields>,
}

#[derive(Deserialize, ToSchema)]
struct BatchRequest {
    #[schema(min_items = 1, max_items = 2048)]
    inputs: Vec<String>,
    parameters: Option<AdapterFields>,
}

#[derive(Serialize, ToSchema)]
struct EmbedResponse {
    embeddings: Vec<f32>,
}

/// Embed a text
#[utoipa::path(post, path = "/embed", tag = "Native", request_body = EncodeRequest, responses(
    (status = 200, description = "The embedding", body = EmbedResponse),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(in crate::http) async fn embed(
    State(app): AppState,
    Extension(report): ItsReport,
    body: JsonBody,
) -> Result<Response> {
    let EncodeRequest { inputs, parameters } = body.parse()?;
    let caller = body.into_caller();
    let adapter = parameters.unwrap_or_default().into_choice(caller.bearer_token)?;
    let headers = headers(&app, &adapter, inputs.chars().count());
    let inputs = vec![Input::Text(non_empty("inputs", inputs)?)];
    let mut encoded = app.inference.embed("inputs", inputs, adapter, &caller.identity, report).await?;
    let response = EmbedResponse { embeddings: encoded.results.remove(0) };
    Ok(replies::json(
        headers.with_digest(encoded.adapter_digest.as_deref()).with_timings(encoded.timings),
        response,
    )
    .await)
}

/// Find the entities in a text
#[utoipa::path(post, path = "/classify", tag = "Native", request_body = EncodeRequest, responses(
    (status = 200, description = "The entities", body = Vec<Entity>),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(in crate::http) async fn classify(
    State(app): AppState,
    Extension(report): ItsReport,
    body: JsonBody,
) -> Result<Response> {
    let EncodeRequest { inputs, parameters } = body.parse()?;
    let batch = BatchRequest { inputs: vec![inputs], parameters };
    let (headers, mut entities) = classify_all(&app, batch, body.into_caller(), report).await?;
    Ok(replies::json(headers, entities.remove(0)).await)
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
    let (headers, entities) = classify_all(&app, body.parse()?, body.into_caller(), report).await?;
    Ok(replies::json(headers, entities).await)
}

async fn classify_all(
    app: &App,
    batch: BatchRequest,
    caller: Caller,
    report: Report,
) -> Result<(Headers, Vec<Vec<Entity>>)> {
    check_entries("inputs", batch.inputs.len(), MAX_INPUTS)?;
    let inputs =
        batch.inputs.into_iter().map(|text| non_empty("inputs", text)).collect::<Result<Vec<_>>>()?;
    let adapter = batch.parameters.unwrap_or_default().into_choice(caller.bearer_token)?;
    let headers = headers(app, &adapter, inputs.iter().map(|text| text.chars().count()).sum());
    let encoded = app.inference.classify(inputs, adapter, &caller.identity, report).await?;
    Ok((
        headers.with_digest(encoded.adapter_digest.as_deref()).with_timings(encoded.timings),
        encoded.results,
    ))
}

fn headers(app: &App, adapter: &AdapterChoice, input_characters: usize) -> Headers {
    Headers::new(&app.info.model_id, app.inference.adapters.name(adapter).as_ref(), input_characters)
}
