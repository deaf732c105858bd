//! Anthropic's `/v1/messages`, with `model` naming the adapter.

mod reply;
mod request;

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use self::reply::MessageWriter;
use self::request::{CountRequest, MessagesRequest, PromptFields};
use crate::http::errors::{AnthropicError, AnthropicErrorBody};
use crate::http::openai::request::{Delivery, SharedFields, choose_adapter};
use crate::http::replies::{self, Headers};
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::http::{AppState, tokens};
use crate::inference::{FieldNames, Input, Job};
use crate::types::error::Result;

/// Write the assistant's next message, in Anthropic's format
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesRequest, responses(
    (status = 200, description = "Anthropic's message object, or its events",
        content((Object = "application/json"), (Object = "text/event-stream"))),
    (status = "4XX", description = "The request is refused", body = AnthropicErrorBody),
))]
pub(in crate::http) async fn create_message(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Response, AnthropicError> {
    let body = body?;
    SharedFields::check(&body)?;
    body.parse::<PromptFields>()?;
    let request: MessagesRequest = body.parse()?;
    let delivery = request.shared.delivery();
    let job = request.into_job(&app.settings, body.into_caller())?;
    let max_tokens = job.max_new_tokens;
    let mut generation = app.inference.generate(job, report).await?;
    let headers = Headers::of(&app.info.model_id, &generation);
    let mut writer = MessageWriter::new(app.name_of(generation.adapter_name()), max_tokens);
    if delivery != Delivery::Whole {
        return Ok(replies::written_stream(headers, generation, writer, Vec::new()));
    }
    while let Some(piece) = generation.next().await? {
        writer.blocks.push(piece);
    }
    Ok(replies::json(headers.with_result(&generation), writer.result(&generation)).await)
}

#[derive(Serialize, ToSchema)]
pub(in crate::http) struct TokenCount {
    input_tokens: usize,
}

/// Count the tokens of the prompt that these messages make
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = CountRequest, responses(
    (status = 200, description = "The count", body = TokenCount),
    (status = "4XX", description = "The request is refused", body = AnthropicErrorBody),
))]
pub(in crate::http) async fn count_tokens(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Json<TokenCount>, AnthropicError> {
    let body = body?;
    body.parse::<PromptFields>()?;
    let CountRequest { model, adapter, prompt } = body.parse()?;
    let (caller, chat) = (body.into_caller(), prompt.into_conversation()?);
    let adapter = choose_adapter(&app.info.model_id, model, adapter, caller.bearer_token)?;
    let job = Job {
        inputs: vec![Input::Chat(chat.into())],
        adapter,
        caller: caller.identity,
        fields: FieldNames { input: "messages", ..FieldNames::default() },
        ..Job::default()
    };
    let input_tokens = tokens::with_tokens(&app, job, report, |_, tokens, _| tokens.len()).await?;
    Ok(Json(TokenCount { input_tokens }))
}
