//! `/v1/chat/completions`.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::chat_reply::{ChatChoice, ChatChunk, ChatWriter};
use super::envelope::{self, Reply, Selection};
use super::messages::{Message, append_to_last_turn, for_template};
use super::request::{MAX_TOP_LOGPROBS, SharedFields};
use super::tools::{ToolFields, describe_tools};
use crate::error::{ErrorKind, Result, invalid};
use crate::http::AppState;
use crate::http::body::JsonBody;
use crate::http::controls::count;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::reports::ItsReport;
use crate::inference::{FieldNames, Input, Job};
use crate::text::{Constraint, Conversation};

#[derive(Deserialize, ToSchema)]
struct ChatRequest {
    #[serde(flatten)]
    shared: SharedFields,
    #[serde(flatten)]
    tools: ToolFields,
    #[schema(min_items = 1)]
    messages: Vec<Message>,
    /// Wins over `max_tokens`.
    #[schema(minimum = 1)]
    max_completion_tokens: Option<i64>,
    logprobs: Option<bool>,
    #[schema(minimum = 0, maximum = 20)]
    top_logprobs: Option<i64>,
    /// Follows the last user message, when there are tools.
    tool_prompt: Option<String>,
    /// For templates that need one, such as ShieldGemma's.
    guideline: Option<String>,
    /// Further variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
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
    body.parse::<ToolFields>()?;
    let request: ChatRequest = body.parse()?;
    // As the caller wrote them, since the order of their keys shows in the prompt.
    let tools = body.json["tools"].as_array_mut().map(std::mem::take).unwrap_or_default();
    let (copies, delivery) = (request.shared.choice_count()?, request.shared.delivery());
    let logprobs = request.logprobs == Some(true);
    let alternatives = count("top_logprobs", request.top_logprobs, 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    if alternatives > 0 && !logprobs {
        return Err(invalid("top_logprobs", "needs `logprobs` to be true").into());
    }
    let (length_field, max_tokens) = match request.max_completion_tokens {
        Some(length) => ("max_completion_tokens", Some(length)),
        None => ("max_tokens", request.shared.max_tokens),
    };

    let mut job = Job {
        copies,
        max_new_tokens: count(length_field, max_tokens, 1..)?,
        fields: FieldNames { input: "messages", max_new_tokens: length_field },
        ..request.shared.into_job(
            &app.info.model_id,
            &app.inference.limits,
            body.into_bearer_token(),
            true,
            alternatives,
        )?
    };
    // The adapter comes first, since its template decides the form of tools and messages.
    let admission = app.inference.admit_job(&mut job, 1, report).await?;
    let templates = &admission.text.templates;
    let rules = request.tools.into_rules(templates.source(true))?;
    let template = templates.source(rules.is_some());
    let mut conversation = Conversation {
        messages: for_template(request.messages, template)?,
        tools: None,
        variables: request.chat_template_kwargs.unwrap_or_default(),
    };
    conversation.variables.extend(request.guideline.map(|guideline| ("guideline".into(), guideline.into())));
    if let Some(rules) = &rules {
        let description = (!template.contains("tools")).then(|| describe_tools(&tools, rules.format));
        for text in request.tool_prompt.iter().chain(&description) {
            append_to_last_turn(&mut conversation.messages, text);
        }
        conversation.tools = Some(tools);
    }

    job.inputs = vec![Input::Chat(conversation)];
    if let Some(rules) = &rules
        && job.constraint.replace(Constraint::ToolCalls(rules.clone())).is_some()
    {
        return Err(ErrorKind::Tool
            .in_field("response_format", "must be of the type text when there are `tools`")
            .into());
    }
    let new_writer = move || ChatWriter::new(rules.clone(), logprobs);
    let generation = app.inference.generate_admitted(job, admission).await?;
    Ok(envelope::run(&app, generation, delivery, Selection::Best(copies), new_writer).await?)
}
