//! `/v1/embeddings`.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http::AppState;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::fields::controls::count;
use crate::http::pooling::fields::{InputFields, PoolingFields};
use crate::http::pooling::reply::{EncodingFormat, Envelope, PooledUsage, Values, texts_of};
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::types::error::Result;
use crate::types::proto::Task;

#[derive(Deserialize, ToSchema)]
struct EmbeddingRequest {
    #[serde(flatten)]
    texts: InputFields,
    encoding_format: Option<EncodingFormat>,
    /// Keeps this many of each embedding's first values.
    #[schema(minimum = 1)]
    dimensions: Option<i64>,
    #[serde(flatten)]
    shared: PoolingFields,
}

#[derive(Serialize, ToSchema)]
struct EmbeddingList {
    object: &'static str,
    model: String,
    data: Vec<Embedding>,
    /// LoRAX's name for `data`. It is left out with base64, which LoRAX never sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    embeddings: Option<Vec<Embedding>>,
    usage: PooledUsage,
}

#[derive(Clone, Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Values,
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
    PoolingFields::check(&body)?;
    body.parse::<InputFields>()?;
    let request: EmbeddingRequest = body.parse()?;
    let (field, inputs) = request.texts.into_inputs()?;
    let mut job = request.shared.into_job(field, &app, body)?;
    job.output.dimensions = count("dimensions", request.dimensions, 1..)?;
    let (envelope, format) =
        (Envelope::new(&app, &job, texts_of(&inputs)), request.encoding_format.unwrap_or_default());
    let pooled = app.inference.pool(&[Task::Embed], inputs, job, report).await?;
    let reply = envelope.send(pooled, move |model, pooled| {
        let embedding = |(index, numbers)| Embedding {
            object: "embedding",
            index,
            embedding: format.encode(numbers, None),
        };
        let data: Vec<Embedding> = pooled.results.into_iter().enumerate().map(embedding).collect();
        let embeddings = (format == EncodingFormat::Float).then(|| data.clone());
        EmbeddingList { object: "list", model, data, embeddings, usage: PooledUsage::new(pooled.token_count) }
    });
    Ok(reply.await)
}
