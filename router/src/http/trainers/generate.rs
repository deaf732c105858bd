//! `/inference/v1/generate`: token ids in, and token ids out.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::http::AppState;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::fields::controls::count;
use crate::http::openai::envelope::{self, ChoiceWriter, Finish, Reply, Selection};
use crate::http::openai::reporting::{PromptReport, Reporting, ReportingFields};
use crate::http::openai::request::{COMPLETION_TOKENS, SharedFields, StreamOptions};
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::inference::{FieldNames, Input, Job, Output, Piece};
use crate::text::Vocabulary;
use crate::types::error::Result;

/// They stand beside `sampling_params`, where other routes have all fields together.
const OUTER_FIELDS: [&str; 5] = ["model", "cache_salt", "stream", "stream_options", "return_token_ids"];

#[derive(Deserialize, ToSchema)]
#[expect(dead_code, reason = "the outer fields are read from `sampling_params`, once they are copied there")]
struct TokensRequest {
    token_ids: Vec<u32>,
    sampling_params: SamplingParams,
    model: Option<String>,
    cache_salt: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    return_token_ids: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct SamplingParams {
    #[serde(flatten)]
    shared: SharedFields,
    #[serde(flatten)]
    reporting: ReportingFields,
    #[schema(minimum = 0)]
    logprobs: Option<i64>,
}

#[derive(Default, Serialize, ToSchema)]
struct TokensChoice {
    index: usize,
    token_ids: Vec<u32>,
    logprobs: Option<TokensLogprobs>,
    #[serde(flatten)]
    finish: Finish,
}

#[derive(Default, Serialize, ToSchema)]
struct TokensLogprobs {
    content: Vec<SampledToken>,
}

#[derive(Serialize, ToSchema)]
struct SampledToken {
    #[serde(flatten)]
    sampled: ScoredId,
    /// The sampled token, and then the likeliest others.
    top_logprobs: Vec<ScoredId>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
struct ScoredId {
    token_id: u32,
    logprob: f32,
}

/// Continue a list of token ids
#[utoipa::path(post, path = "/inference/v1/generate", operation_id = "generate_tokens", tag = "vLLM",
    request_body = TokensRequest,
    responses(
        (status = 200, description = "The choices, or chunks of the same shape", content(
            (Reply<TokensChoice> = "application/json"), (Reply<TokensChoice> = "text/event-stream"))),
        (status = "4XX", description = "The request is refused", body = OpenAiErrorBody),
    ),
)]
pub(in crate::http) async fn generate(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Response, OpenAiError> {
    let mut body = body?;
    for name in OUTER_FIELDS {
        if let (Some(value), Some(Value::Object(inner))) =
            (body.json.get(name).filter(|it| !it.is_null()).cloned(), body.json.get_mut("sampling_params"))
        {
            inner.insert(name.into(), value);
        }
    }
    let TokensRequest { token_ids, sampling_params, .. } = body.parse()?;
    let SamplingParams { shared, reporting, logprobs } = sampling_params;
    let (copies, delivery) = (shared.choice_count()?, shared.delivery());
    let max_tokens = count("max_tokens", shared.max_tokens, 1..)?;
    let logprobs = count("logprobs", logprobs, app.settings.logprob_counts())?;
    let mut job = Job {
        inputs: vec![Input::Tokens(token_ids)],
        copies,
        max_new_tokens: Some(COMPLETION_TOKENS),
        fields: FieldNames { input: "token_ids", max_new_tokens: "max_tokens" },
        ..shared.into_job(&app.settings, body.into_caller(), true)?
    };
    job.limit_output(max_tokens);
    let reporting = reporting.apply(&mut job, logprobs, &app.settings)?;
    let generation = app.inference.generate(job, report).await?;
    Ok(envelope::run(&app, generation, delivery, Selection::All, move |_| Writer(reporting)).await?)
}

struct Writer(Reporting);

impl ChoiceWriter for Writer {
    const ID_PREFIX: &str = "generate-tokens";
    const OBJECT: &str = "generate.tokens";
    const CHUNK_OBJECT: &str = "generate.tokens";
    const HAS_REQUEST_ID: bool = true;
    type Chunk = TokensChoice;
    type Choice = TokensChoice;

    fn write(&mut self, piece: Piece, output: &Output, _: &Vocabulary) -> TokensChoice {
        let token = &piece.token.scored;
        let sampled = ScoredId { token_id: token.id, logprob: token.logprob };
        let logprobs = self.0.logprobs.map(|count| {
            let others = token.top_logprobs.iter().take(count).filter(|(id, _)| *id != token.id);
            let others = others.map(|&(token_id, logprob)| ScoredId { token_id, logprob });
            let top_logprobs = std::iter::once(sampled).chain(others).collect();
            TokensLogprobs { content: vec![SampledToken { sampled, top_logprobs }] }
        });
        TokensChoice {
            index: piece.sequence,
            token_ids: vec![token.id],
            logprobs,
            finish: Finish::of(output),
        }
    }

    fn aborted(&self, index: usize) -> TokensChoice {
        let logprobs = self.0.logprobs.map(|_| TokensLogprobs::default());
        TokensChoice { index, token_ids: Vec::new(), logprobs, finish: Finish::ABORTED }
    }

    fn join(index: usize, chunks: Vec<TokensChoice>) -> TokensChoice {
        let mut choice = TokensChoice { index, ..TokensChoice::default() };
        for chunk in chunks {
            choice.token_ids.extend(chunk.token_ids);
            choice.finish = chunk.finish;
            if let Some(more) = chunk.logprobs {
                choice.logprobs.get_or_insert_default().content.extend(more.content);
            }
        }
        choice
    }

    fn report_prompt(&self, output: &Output, vocabulary: &Vocabulary) -> PromptReport {
        self.0.prompt(output, vocabulary)
    }
}
