//! `/v1/embeddings`.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::request::Prompts;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::fields::adapter::AdapterFields;
use crate::http::fields::controls::short;
use crate::http::native::encoders::MAX_INPUTS;
use crate::http::replies::{self, Headers};
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::http::{App, AppState};
use crate::inference::Input;
use crate::types::error::{Result, invalid};

const OPENAI_MODELS: [&str; 3] =
    ["text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large"];

#[derive(Deserialize, ToSchema)]
struct EmbeddingRequest {
    /// An adapter's id, or the base model's. An `adapter_id` wins over it.
    model: String,
    input: Prompts,
    #[serde(flatten)]
    adapter: AdapterFields,
    /// LoRAX's place for the adapter's fields.
    parameters: Option<AdapterFields>,
    encoding_format: Option<EncodingFormat>,
    /// If given, it must be the model's own.
    dimensions: Option<i64>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
enum EncodingFormat {
    Float,
    Base64,
}

#[derive(Serialize, ToSchema)]
struct EmbeddingList {
    object: &'static str,
    model: String,
    data: Vec<Embedding>,
    /// LoRAX's name for `data`. It is left out with base64, which LoRAX never sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    embeddings: Option<Vec<Embedding>>,
    usage: EmbeddingUsage,
}

#[derive(Clone, Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Numbers(Vec<f32>),
    /// Of little-endian 32-bit floats.
    Base64(String),
}

#[derive(Serialize, ToSchema)]
struct EmbeddingUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

/// Embed one text or several
#[utoipa::path(post, path = "/v1/embeddings", operation_id = "embeddings", tag = "OpenAI",
    request_body = EmbeddingRequest,
    responses(
        (status = 200, description = "The embeddings", body = EmbeddingList),
        (status = "4XX", description = "The request is refused", body = OpenAiErrorBody),
    ),
)]
pub(in crate::http) async fn embed(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Response, OpenAiError> {
    let body = body?;
    body.parse::<AdapterFields>()?;
    let request: EmbeddingRequest = body.parse()?;
    let fields = request.parameters.unwrap_or_default().or(request.adapter);
    let caller = body.into_caller();
    let mut choice = fields.into_choice(caller.bearer_token)?;
    if choice.id.as_deref().is_none_or(str::is_empty) {
        choice.id = short("model", Some(request.model))?.filter(|id| !stands_for_the_base(&app, id));
    }
    let adapter = app.inference.adapters.name(&choice);
    let inputs = request.input.into_inputs("input", MAX_INPUTS)?;
    let characters = |input: &Input| if let Input::Text(text) = input { text.chars().count() } else { 0 };
    let headers = Headers::new(&app.info.model_id, adapter.as_ref(), inputs.iter().map(characters).sum());

    let encoded = app.inference.embed("input", inputs, choice, &caller.identity, report).await?;
    let size = encoded.results[0].len();
    if request.dimensions.is_some_and(|dimensions| dimensions != size as i64) {
        return Err(invalid("dimensions", format!("must be this model's own, {size}")).into());
    }
    let as_base64 = request.encoding_format == Some(EncodingFormat::Base64);
    let embedding = |(index, numbers): (usize, Vec<f32>)| {
        let embedding = if as_base64 {
            Vector::Base64(
                BASE64_STANDARD.encode(numbers.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()),
            )
        } else {
            Vector::Numbers(numbers)
        };
        Embedding { object: "embedding", index, embedding }
    };
    let data: Vec<Embedding> = encoded.results.into_iter().enumerate().map(embedding).collect();
    let list = EmbeddingList {
        object: "list",
        model: adapter.map_or_else(|| app.info.model_id.clone(), |adapter| adapter.id),
        embeddings: (!as_base64).then(|| data.clone()),
        data,
        usage: EmbeddingUsage { prompt_tokens: encoded.token_count, total_tokens: encoded.token_count },
    };
    Ok(replies::json(
        headers.with_digest(encoded.adapter_digest.as_deref()).with_timings(encoded.timings),
        list,
    )
    .await)
}

/// LoRAX never read `model` on this route, so its callers leave their client's default, or shorten the id.
fn stands_for_the_base(app: &App, id: &str) -> bool {
    let base = app.info.model_id.as_str();
    let is_base = id == base || base.trim_end_matches('/').rsplit('/').next() == Some(id);
    (is_base || OPENAI_MODELS.contains(&id)) && !app.inference.adapters.public_ids().contains(id)
}
