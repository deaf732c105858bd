//! `/rerank`: that of vLLM, Cohere and Jina with `documents`, and TEI's with `texts`.

use axum::Extension;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fields::PoolingFields;
use super::reply::{PooledUsage, reply_id};
use super::score::score_pairs;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::fields::controls::count;
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::http::{App, AppState};
use crate::inference::ActivationChoice;
use crate::telemetry::Report;
use crate::types::error::{Result, invalid};

#[derive(Deserialize, ToSchema)]
struct RerankRequest {
    query: String,
    #[schema(min_items = 1, max_items = 2048)]
    documents: Option<Vec<GivenDocument>>,
    /// TEI's name for `documents`. The reply then has TEI's form, and its scores go through a sigmoid.
    texts: Option<Vec<String>>,
    /// Returns only this many. Zero is all.
    #[schema(minimum = 0)]
    top_n: Option<i64>,
    /// False gives the logits.
    use_activation: Option<bool>,
    /// True gives the logits too.
    raw_scores: Option<bool>,
    /// The default is true with `documents`, and false with `texts`.
    return_documents: Option<bool>,
    /// TEI's name for `return_documents`.
    return_text: Option<bool>,
    /// Keeps this many of each document's first tokens. Zero is all.
    #[schema(minimum = 0)]
    max_tokens_per_doc: Option<i64>,
    #[serde(flatten)]
    shared: PoolingFields,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = r#"expected a string, or an object like {"text": "..."}"#)]
enum GivenDocument {
    Text(String),
    Object(RerankDocument),
}

#[derive(Deserialize, Serialize, ToSchema)]
struct RerankDocument {
    text: String,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum RerankReply {
    Results {
        id: String,
        model: String,
        usage: PooledUsage,
        results: Vec<RerankResult>,
    },
    /// For `texts`.
    Ranks(Vec<Rank>),
}

#[derive(Serialize, ToSchema)]
struct RerankResult {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<RerankDocument>,
    relevance_score: f32,
}

#[derive(Serialize, ToSchema)]
struct Rank {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    score: f32,
}

/// Order documents by their relevance to a query
#[utoipa::path(post, path = "/rerank", tag = "Scoring", request_body = RerankRequest, responses(
    (status = 200, description = "The documents, best first", body = RerankReply),
    (status = "4XX", description = "It is refused. With `texts`, in the native shape", body = OpenAiErrorBody),
))]
pub(super) async fn rerank(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Response {
    let is_tei = body.as_ref().is_ok_and(|body| !body.json["texts"].is_null());
    let outcome = async { rank(&app, body?, report, is_tei).await }.await;
    if is_tei { outcome.into_response() } else { outcome.map_err(OpenAiError::from).into_response() }
}

async fn rank(app: &App, body: JsonBody, report: Report, is_tei: bool) -> Result<Response> {
    PoolingFields::check(&body)?;
    let request: RerankRequest = body.parse()?;
    let text = |(GivenDocument::Text(text) | GivenDocument::Object(RerankDocument { text }))| text;
    let (field, texts) = match (request.documents, request.texts) {
        (Some(documents), None) => ("documents", documents.into_iter().map(text).collect()),
        (None, Some(texts)) => ("texts", texts),
        (None, None) => return Err(invalid("documents", "is required")),
        (Some(_), Some(_)) => return Err(invalid("texts", "must be null when `documents` is set")),
    };
    let unless_zero = |field, given| count(field, given, 0..).map(|count| count.filter(|&count| count > 0));
    let top_n = unless_zero("top_n", request.top_n)?.unwrap_or(usize::MAX);
    let mut job = request.shared.into_job(field, app, body)?;
    let longest = app.inference.limits.max_input_length;
    job.input.max_document_tokens =
        unless_zero("max_tokens_per_doc", request.max_tokens_per_doc)?.map(|most| most.min(longest + 1));
    job.output.activation = match request.use_activation == Some(false) || request.raw_scores == Some(true) {
        true => ActivationChoice::Raw,
        false if is_tei => ActivationChoice::Sigmoid,
        false => ActivationChoice::Score,
    };
    let mut returned =
        request.return_documents.or(request.return_text).unwrap_or(!is_tei).then(|| texts.clone());

    let (envelope, pooled) = score_pairs(app, ("query", vec![request.query]), texts, job, report).await?;
    let reply = envelope.send(pooled, move |model, pooled| {
        let mut scores: Vec<(usize, f32)> = pooled.results.into_iter().enumerate().collect();
        scores.sort_by(|one, other| other.1.total_cmp(&one.1));
        let ranks = scores.into_iter().take(top_n).map(|(index, score)| Rank {
            index,
            text: returned.as_mut().map(|texts| std::mem::take(&mut texts[index])),
            score,
        });
        if is_tei {
            return RerankReply::Ranks(ranks.collect());
        }
        let results = ranks.map(|Rank { index, text, score }| RerankResult {
            index,
            document: text.map(|text| RerankDocument { text }),
            relevance_score: score,
        });
        let (id, usage) = (reply_id("rerank"), PooledUsage::new(pooled.token_count));
        RerankReply::Results { id, model, usage, results: results.collect() }
    });
    Ok(reply.await)
}
