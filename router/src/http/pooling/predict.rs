//! TEI's `/predict`.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fields::{MAX_INPUTS, PoolingFields};
use super::reply::{Envelope, texts_of};
use crate::http::AppState;
use crate::http::errors::NativeErrorBody;
use crate::http::fields::controls::{check_entries, non_empty};
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::inference::{ActivationChoice, Input, PoolingInput};
use crate::types::error::{Result, invalid};
use crate::types::proto::Task;

#[derive(Deserialize, ToSchema)]
struct PredictRequest {
    inputs: PredictInputs,
    /// True gives the logits.
    raw_scores: Option<bool>,
    #[serde(flatten)]
    shared: PoolingFields,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a text, a list of one or two texts, or a list of such lists")]
enum PredictInputs {
    Text(String),
    /// One text, or a pair.
    Texts(Vec<String>),
    Batch(Vec<Vec<String>>),
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Predictions {
    One(Vec<Prediction>),
    Batch(Vec<Vec<Prediction>>),
}

#[derive(Serialize, ToSchema)]
struct Prediction {
    score: f32,
    label: String,
}

/// Classify a text, a pair, or a batch of them
#[utoipa::path(post, path = "/predict", tag = "Scoring", request_body = PredictRequest, responses(
    (status = 200, description = "Every label with its score, highest first", body = Predictions),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(super) async fn predict(
    State(app): AppState,
    Extension(report): ItsReport,
    body: JsonBody,
) -> Result<Response> {
    PoolingFields::check(&body)?;
    let request: PredictRequest = body.parse()?;
    let (is_batch, batch) = match request.inputs {
        PredictInputs::Text(text) => (false, vec![vec![text]]),
        PredictInputs::Texts(texts) => (false, vec![texts]),
        PredictInputs::Batch(batch) => (true, batch),
    };
    check_entries("inputs", batch.len(), MAX_INPUTS)?;
    let inputs = batch.into_iter().map(text_or_pair).collect::<Result<Vec<_>>>()?;
    let mut job = request.shared.into_job("inputs", &app, body)?;
    if request.raw_scores == Some(true) {
        job.output.activation = ActivationChoice::Raw;
    }
    let envelope = Envelope::new(&app, &job, texts_of(&inputs));
    let pooled = app.inference.pool(&[Task::Classify], inputs, job, report).await?;
    let reply = envelope.send(pooled, move |_, pooled| {
        let mut batch: Vec<_> =
            pooled.results.iter().map(|scores| ranked(scores, &pooled.head.labels)).collect();
        if is_batch { Predictions::Batch(batch) } else { Predictions::One(batch.remove(0)) }
    });
    Ok(reply.await)
}

fn text_or_pair(texts: Vec<String>) -> Result<PoolingInput> {
    let mut texts = texts.into_iter();
    match (texts.next(), texts.next(), texts.next()) {
        (Some(text), None, _) => Ok(PoolingInput::One(Input::Text(non_empty("inputs", text)?))),
        (Some(first), Some(second), None) => Ok(PoolingInput::Pair(first, second)),
        _ => {
            Err(invalid("inputs", r#"must have one or two texts in a list. A batch is [["one"], ["other"]]"#))
        }
    }
}

fn ranked(scores: &[f32], labels: &[String]) -> Vec<Prediction> {
    let prediction = |(&score, label): (&f32, &String)| Prediction { score, label: label.clone() };
    let mut predictions: Vec<_> = scores.iter().zip(labels).map(prediction).collect();
    predictions.sort_by(|one, other| other.score.total_cmp(&one.score));
    predictions
}
