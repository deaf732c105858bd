//! vLLM's `/score`.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fields::{MAX_INPUTS, PoolingFields};
use super::reply::{Envelope, PooledList};
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::fields::controls::check_entries;
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::http::{App, AppState};
use crate::inference::{ActivationChoice, Pooled, PoolingJob};
use crate::telemetry::Report;
use crate::types::error::{Result, invalid};

/// Of all copies of a query together, since it is read again with each document.
const MAX_REPEATED_BYTES: usize = 16 << 20;

#[derive(Deserialize, ToSchema)]
struct ScoreRequest {
    /// One for all documents, or one for each.
    queries: Option<Texts>,
    documents: Option<Texts>,
    /// vLLM's other names for `queries`.
    text_1: Option<Texts>,
    data_1: Option<Texts>,
    /// vLLM's other names for `documents`.
    text_2: Option<Texts>,
    data_2: Option<Texts>,
    items: Option<Texts>,
    /// False gives the logits.
    use_activation: Option<bool>,
    #[serde(flatten)]
    shared: PoolingFields,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Texts {
    One(String),
    Several(Vec<String>),
}

#[derive(Serialize, ToSchema)]
struct Score {
    index: usize,
    object: &'static str,
    score: f32,
}

/// Score pairs of texts
#[utoipa::path(post, path = "/score", tag = "Scoring", request_body = ScoreRequest, responses(
    (status = 200, description = "A score for each pair, in order", body = PooledList<Score>),
    (status = "4XX", description = "The request is refused", body = OpenAiErrorBody),
))]
pub(super) async fn score(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Response, OpenAiError> {
    let body = body?;
    PoolingFields::check(&body)?;
    let request: ScoreRequest = body.parse()?;
    let queries =
        only_one([("queries", request.queries), ("text_1", request.text_1), ("data_1", request.data_1)])?;
    let (field, documents) = only_one([
        ("documents", request.documents),
        ("text_2", request.text_2),
        ("data_2", request.data_2),
        ("items", request.items),
    ])?;
    let mut job = request.shared.into_job(field, &app, body)?;
    job.output.activation =
        if request.use_activation == Some(false) { ActivationChoice::Raw } else { ActivationChoice::Score };
    let (envelope, pooled) = score_pairs(&app, queries, documents, job, report).await?;
    let reply = envelope.send(pooled, |model, pooled| {
        let scores = pooled.results.into_iter().enumerate();
        let data = scores.map(|(index, score)| Score { index, object: "score", score }).collect();
        PooledList::new("score", model, pooled.token_count, data)
    });
    Ok(reply.await)
}

/// The queries come with the name of their field.
pub(super) async fn score_pairs(
    app: &App,
    (field, queries): (&str, Vec<String>),
    documents: Vec<String>,
    job: PoolingJob,
    report: Report,
) -> Result<(Envelope, Pooled<f32>)> {
    check_entries(job.field, documents.len(), MAX_INPUTS)?;
    if queries.len() != 1 && queries.len() != documents.len() {
        let complaint =
            format!("must have one text, or one for each of the {} in `{}`", documents.len(), job.field);
        return Err(invalid(field, complaint));
    }
    if queries.len() == 1 && queries[0].len() * documents.len() > MAX_REPEATED_BYTES {
        let most = MAX_REPEATED_BYTES / documents.len();
        return Err(invalid(field, format!("must have at most {most} bytes with this many documents")));
    }
    let envelope = Envelope::new(app, &job, queries.iter().chain(&documents));
    let pairs = queries.iter().cycle().cloned().zip(documents).collect();
    Ok((envelope, app.inference.score(pairs, job, report).await?))
}

/// From a field that has several names.
fn only_one<const N: usize>(
    fields: [(&'static str, Option<Texts>); N],
) -> Result<(&'static str, Vec<String>)> {
    let usual_name = fields[0].0;
    let mut given = fields.into_iter().filter_map(|(name, texts)| Some((name, texts?)));
    match (given.next(), given.next()) {
        (None, _) => Err(invalid(usual_name, "is required")),
        (Some((name, _)), Some((other, _))) => {
            Err(invalid(other, format!("must be null when `{name}` is set")))
        }
        (Some((name, Texts::One(text))), None) => Ok((name, vec![text])),
        (Some((name, Texts::Several(texts))), None) => Ok((name, texts)),
    }
}
