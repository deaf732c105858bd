//! vLLM's `/pooling`, which gives any head's output as it is.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fields::{InputFields, PoolingFields};
use super::reply::{EncodingFormat, Envelope, PooledList, Values, texts_of};
use crate::http::AppState;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::fields::controls::count;
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::inference::ActivationChoice;
use crate::types::error::{Result, invalid};
use crate::types::proto::Task;

const TASKS: [Task; 4] = [Task::Embed, Task::Classify, Task::EmbedTokens, Task::ClassifyTokens];

#[derive(Deserialize, ToSchema)]
struct PoolingRequest {
    #[serde(flatten)]
    texts: InputFields,
    /// `embed`, `classify`, `token_embed` or `token_classify`. The default is the first that is served.
    task: Option<String>,
    /// False gives a classifier's logits.
    use_activation: Option<bool>,
    /// Keeps this many of an embedding's first values.
    #[schema(minimum = 1)]
    dimensions: Option<i64>,
    encoding_format: Option<EncodingFormat>,
    #[serde(flatten)]
    shared: PoolingFields,
}

#[derive(Serialize, ToSchema)]
struct PoolingOutput {
    index: usize,
    object: &'static str,
    data: Values,
}

/// Run any head but the LM head
#[utoipa::path(post, path = "/pooling", tag = "Scoring", request_body = PoolingRequest, responses(
    (status = 200, description = "A vector for each input, or for each token", body = PooledList<PoolingOutput>),
    (status = "4XX", description = "The request is refused", body = OpenAiErrorBody),
))]
pub(super) async fn pooling(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Response, OpenAiError> {
    let body = body?;
    PoolingFields::check(&body)?;
    body.parse::<InputFields>()?;
    let request: PoolingRequest = body.parse()?;
    let is_wanted = |task: &Task| request.task.as_deref().is_none_or(|name| name == task.name());
    let tasks: Vec<Task> = TASKS.into_iter().filter(is_wanted).collect();
    if tasks.is_empty() {
        return Err(invalid("task", format!("must be one of {}", TASKS.map(Task::name).join(", "))).into());
    }
    let (field, inputs) = request.texts.into_inputs()?;
    let mut job = request.shared.into_job(field, &app, body)?;
    job.output.dimensions = count("dimensions", request.dimensions, 1..)?;
    if request.use_activation == Some(false) {
        job.output.activation = ActivationChoice::Raw;
    }
    let (envelope, format) =
        (Envelope::new(&app, &job, texts_of(&inputs)), request.encoding_format.unwrap_or_default());
    let pooled = app.inference.pool(&tasks, inputs, job, report).await?;
    let reply = envelope.send(pooled, move |model, pooled| {
        let row_width = pooled.head.task().is_per_token().then_some(pooled.head.width as usize);
        let output = |(index, numbers)| PoolingOutput {
            index,
            object: "pooling",
            data: format.encode(numbers, row_width),
        };
        PooledList::new(
            "pool",
            model,
            pooled.token_count,
            pooled.results.into_iter().enumerate().map(output).collect(),
        )
    });
    Ok(reply.await)
}
