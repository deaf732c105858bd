//! `/v1/chat/completions`.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::chat_reply::{ChatChoice, ChatChunk, ChatWriter};
use super::envelope::{self, Reply, Selection};
use super::messages::{Message, for_template};
use super::request::{MAX_TOP_LOGPROBS, SharedFields};
use super::tools::ToolFields;
use crate::http::AppState;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::fields::controls::count;
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::inference::{FieldNames, Input, Job, Output};
use crate::text::{Conversation, Tools};
use crate::types::error::{Result, invalid};

const REASONING_EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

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
    /// The model goes on with the last message, and starts no new one.
    continue_final_message: Option<bool>,
    /// Whether the prompt ends with the start of the assistant's turn. The default is true.
    add_generation_prompt: Option<bool>,
    /// For templates that read it or `enable_thinking`, which `none` turns off.
    reasoning_effort: Option<String>,
    /// For templates that show them, each with a `title` and a `text`.
    #[schema(value_type = Option<Vec<Object>>)]
    documents: Option<Vec<Value>>,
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
    let definitions = body.json["tools"].as_array_mut().map(std::mem::take).unwrap_or_default();
    let (copies, delivery) = (request.shared.choice_count()?, request.shared.delivery());
    let logprobs = request.logprobs == Some(true);
    let top_logprobs = count("top_logprobs", request.top_logprobs, 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    if top_logprobs > 0 && !logprobs {
        return Err(invalid("top_logprobs", "needs `logprobs` to be true").into());
    }
    let (length_field, max_tokens) = match request.max_completion_tokens {
        Some(length) => ("max_completion_tokens", Some(length)),
        None => ("max_tokens", request.shared.max_tokens),
    };

    if request.reasoning_effort.as_deref().is_some_and(|effort| !REASONING_EFFORTS.contains(&effort)) {
        return Err(
            invalid("reasoning_effort", format!("must be one of {}", REASONING_EFFORTS.join(", "))).into()
        );
    }
    let mut variables = request.chat_template_kwargs.unwrap_or_default();
    variables.extend(request.guideline.map(|guideline| ("guideline".into(), guideline.into())));
    variables.extend(request.add_generation_prompt.map(|adds| ("add_generation_prompt".into(), adds.into())));
    let is_set = |name| variables.get(name) == Some(&Value::Bool(true));
    let continues_final_message = request.continue_final_message.unwrap_or(is_set("continue_final_message"));
    if continues_final_message && is_set("add_generation_prompt") {
        return Err(invalid("add_generation_prompt", "must be false with `continue_final_message`").into());
    }
    let conversation = Conversation {
        messages: for_template(request.messages)?,
        tools: request.tools.into_choice()?.map(|choice| Tools {
            definitions,
            choice,
            prompt: request.tool_prompt,
        }),
        variables,
        reasoning_effort: request.reasoning_effort,
        documents: request.documents,
        continues_final_message,
        separates_reasoning: true,
    };
    let limits = &app.inference.limits;
    let job = Job {
        inputs: vec![Input::Chat(conversation.into())],
        copies,
        max_new_tokens: count(length_field, max_tokens, 1..)?,
        fields: FieldNames { input: "messages", max_new_tokens: length_field },
        ..request.shared.into_job(&app.info.model_id, limits, body.into_caller(), true, top_logprobs)?
    };
    let generation = app.inference.generate(job, report).await?;
    let new_writer = |_: &Output| ChatWriter::new(logprobs);
    Ok(envelope::run(&app, generation, delivery, Selection::Best(copies), new_writer).await?)
}
