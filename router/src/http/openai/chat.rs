//! `/v1/chat/completions`.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use utoipa::ToSchema;

use super::chat_reply::{ChatChoice, ChatChunk, ChatWriter};
use super::conversation::{ConversationFields, read_conversation};
use super::envelope::{self, Reply, Selection};
use super::reporting::ReportingFields;
use super::request::SharedFields;
use super::tools::ToolFields;
use crate::http::AppState;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::fields::controls::count;
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::inference::{FieldNames, Input, Job};
use crate::types::error::{Result, invalid};

#[derive(Deserialize, ToSchema)]
#[expect(dead_code, reason = "it describes the body, whose parts are read one by one")]
struct ChatRequest {
    #[serde(flatten)]
    own: ChatFields,
    #[serde(flatten)]
    conversation: ConversationFields,
    #[serde(flatten)]
    tools: ToolFields,
    #[serde(flatten)]
    shared: SharedFields,
    #[serde(flatten)]
    reporting: ReportingFields,
}

#[derive(Deserialize, ToSchema)]
struct ChatFields {
    /// Wins over `max_tokens`.
    #[schema(minimum = 1)]
    max_completion_tokens: Option<i64>,
    logprobs: Option<bool>,
    #[schema(minimum = 0)]
    top_logprobs: Option<i64>,
    /// False leaves the reasoning out of the reply.
    include_reasoning: Option<bool>,
    /// The answer begins with the last message, if that is the assistant's.
    echo: Option<bool>,
    /// Adds the prompt as the template wrote it.
    return_prompt_text: Option<bool>,
}

/// Write the assistant's next message
#[utoipa::path(post, path = "/v1/chat/completions", tag = "OpenAI", request_body = ChatRequest, responses(
    (status = 200, description = "The choices, or chunks of them", content(
        (Reply<ChatChoice> = "application/json"), (Reply<ChatChunk> = "text/event-stream"))),
    (status = "4XX", description = "The request is refused", body = OpenAiErrorBody),
))]
pub(in crate::http) async fn chat(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Response, OpenAiError> {
    let mut body = body?;
    SharedFields::check(&body)?;
    let (shared, request) = (body.parse::<SharedFields>()?, body.parse::<ChatFields>()?);
    let (reporting, conversation) =
        (body.parse::<ReportingFields>()?, read_conversation(&mut body, &app.settings)?);
    let (copies, delivery) = (shared.choice_count()?, shared.delivery());
    let top_logprobs = count("top_logprobs", request.top_logprobs, app.settings.logprob_counts())?;
    let logprobs = (request.logprobs == Some(true)).then(|| top_logprobs.unwrap_or(0));
    if top_logprobs > Some(0) && logprobs.is_none() {
        return Err(invalid("top_logprobs", "needs `logprobs` to be true").into());
    }
    let (length_field, max_tokens) = match request.max_completion_tokens {
        Some(length) => ("max_completion_tokens", Some(length)),
        None => ("max_tokens", shared.max_tokens),
    };
    let echoed =
        conversation.messages.last().filter(|it| request.echo == Some(true) && it["role"] == "assistant");
    let echo = echoed.and_then(|message| message["content"].as_str());
    let echo = echo.map(|text| conversation.images.without_marks(text));
    let mut job = Job {
        inputs: vec![Input::Chat(conversation.into())],
        copies,
        fields: FieldNames { input: "messages", max_new_tokens: length_field },
        ..shared.into_job(&app.settings, body.into_caller(), true)?
    };
    job.limit_output(count(length_field, max_tokens, 1..)?);
    let writer = ChatWriter {
        reporting: reporting.apply(&mut job, logprobs, &app.settings)?,
        shows_reasoning: request.include_reasoning != Some(false),
        shows_prompt_text: request.return_prompt_text == Some(true),
        echo,
        call_count: 0,
    };
    let selection = if job.beam_length_penalty.is_some() { Selection::All } else { Selection::Best(copies) };
    let generation = app.inference.generate(job, report).await?;
    Ok(envelope::run(&app, generation, delivery, selection, move |_| writer.clone()).await?)
}
