//! `/classify`: vLLM's with `input` or `messages`, and LoRAX's with `inputs`.

use axum::Extension;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fields::{InputFields, PoolingFields};
use super::reply::{Envelope, PooledList, texts_of};
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::native::encoders::find_entities;
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::http::{App, AppState};
use crate::inference::ActivationChoice;
use crate::telemetry::Report;
use crate::text::Entity;
use crate::types::error::{Result, invalid};
use crate::types::proto::Task;

#[derive(Deserialize, ToSchema)]
struct ClassifyRequest {
    #[serde(flatten)]
    texts: InputFields,
    /// In place of `input`: a text whose entities are wanted.
    #[schema(min_length = 1)]
    inputs: Option<String>,
    /// False gives the logits.
    use_activation: Option<bool>,
    #[serde(flatten)]
    shared: PoolingFields,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum ClassifyReply {
    Classes(PooledList<Classification>),
    /// For `inputs`.
    Entities(Vec<Entity>),
}

#[derive(Serialize, ToSchema)]
struct Classification {
    index: usize,
    /// The likeliest.
    label: String,
    probs: Vec<f32>,
    num_classes: usize,
}

/// Classify texts, or find the entities in one
#[utoipa::path(post, path = "/classify", tag = "Scoring", request_body = ClassifyRequest, responses(
    (status = 200, description = "The classes of each input, or the entities", body = ClassifyReply),
    (status = "4XX", description = "It is refused. With `inputs`, in the native shape", body = OpenAiErrorBody),
))]
pub(super) async fn classify(State(app): AppState, Extension(report): ItsReport, body: JsonBody) -> Response {
    if body.json["input"].is_null() && body.json["messages"].is_null() {
        return entities(&app, body, report).await.into_response();
    }
    classes(&app, body, report).await.map_err(OpenAiError::from).into_response()
}

fn parse(body: &JsonBody) -> Result<ClassifyRequest> {
    PoolingFields::check(body)?;
    body.parse::<InputFields>()?;
    body.parse()
}

async fn entities(app: &App, body: JsonBody, report: Report) -> Result<Response> {
    let request = parse(&body)?;
    let text =
        request.inputs.ok_or_else(|| invalid("inputs", "is required, or `input` for a text's classes"))?;
    if request.use_activation == Some(false) {
        return Err(invalid("use_activation", "cannot be false for entities. /pooling gives the logits"));
    }
    let job = request.shared.into_job("inputs", app, body)?;
    let (envelope, pooled) = find_entities(app, vec![text], job, report).await?;
    Ok(envelope.send(pooled, |_, mut pooled| ClassifyReply::Entities(pooled.results.remove(0))).await)
}

async fn classes(app: &App, body: JsonBody, report: Report) -> Result<Response> {
    let request = parse(&body)?;
    if request.inputs.is_some() {
        return Err(invalid("inputs", "asks for entities, so it must be null beside `input` or `messages`"));
    }
    let (field, inputs) = request.texts.into_inputs()?;
    let mut job = request.shared.into_job(field, app, body)?;
    if request.use_activation == Some(false) {
        job.output.activation = ActivationChoice::Raw;
    }
    let envelope = Envelope::new(app, &job, texts_of(&inputs));
    let pooled = app.inference.pool(&[Task::Classify], inputs, job, report).await?;
    let reply = envelope.send(pooled, |model, pooled| {
        let classification = |(index, probs): (usize, Vec<f32>)| {
            // Of equals, the first.
            let likeliest =
                pooled.head.labels.iter().zip(&probs).min_by(|one, other| other.1.total_cmp(one.1));
            let label = likeliest.map(|(label, _)| label.clone()).unwrap_or_default();
            Classification { index, label, num_classes: probs.len(), probs }
        };
        let data = pooled.results.into_iter().enumerate().map(classification).collect();
        ClassifyReply::Classes(PooledList::new("classify", model, pooled.token_count, data))
    });
    Ok(reply.await)
}
