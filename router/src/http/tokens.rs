//! Between text and token ids, with LoRAX's body or vLLM's.

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::errors::NativeErrorBody;
use super::fields::adapter::AdapterFields;
use super::fields::controls::check_entries;
use super::openai::conversation::{ConversationFields, read_conversation};
use super::openai::request::choose_adapter;
use super::openai::tools::ToolFields;
use super::server::body::JsonBody;
use super::server::reports::ItsReport;
use super::{App, AppState};
use crate::inference::{FieldNames, Input, Job, check_ids};
use crate::telemetry::Report;
use crate::text::TextModel;
use crate::types::error::{Result, invalid};

/// Unless the model takes more. That many need some 40 MiB while their reply is made.
const MAX_TOKENIZED: usize = 1 << 17;

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it describes the body, whose parts are read one by one")]
enum TokenizeBody {
    Text(Box<TokenizeRequest>),
    Chat(Box<TokenizeChat>),
}

#[derive(Deserialize, ToSchema)]
#[expect(dead_code, reason = "it is a part of that description")]
struct TokenizeChat {
    #[serde(flatten)]
    own: TokenizeRequest,
    #[serde(flatten)]
    conversation: ConversationFields,
    #[serde(flatten)]
    tools: ToolFields,
}

#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    /// LoRAX's field. The reply is a list of tokens with their offsets.
    inputs: Option<String>,
    /// vLLM's field. With it or with `messages`, the reply has the ids and their count.
    prompt: Option<String>,
    /// The default is true, but false for `messages`.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
    /// An adapter may have a tokenizer of its own.
    model: Option<String>,
    parameters: Option<AdapterFields>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Tokenized {
    Spans(Vec<TokenSpan>),
    Ids { count: usize, max_model_len: usize, tokens: Vec<u32>, token_strs: Option<Vec<String>> },
}

#[derive(Serialize, ToSchema)]
struct TokenSpan {
    id: u32,
    /// As the vocabulary spells it.
    text: String,
    /// In characters. Both are zero if the text has images.
    start: usize,
    stop: usize,
}

/// Calls `finish` with the tokens of a job's one input, and their offsets unless it has images. Refuses more
/// tokens than a reply should hold.
pub(super) async fn with_tokens<T: Send + 'static>(
    app: &App,
    mut job: Job,
    report: Report,
    finish: impl FnOnce(&TextModel, &[u32], &[(usize, usize)]) -> T + Send + 'static,
) -> Result<T> {
    let (inference, field) = (&app.inference, job.fields.input);
    let most = MAX_TOKENIZED.max(inference.limits.max_total_tokens);
    if inference.has_images(&job.inputs[0]) {
        let (tokens, model) = inference.tokenize_with_images(job, most, report).await?;
        return inference
            .workers
            .read(size_of_val(&tokens[..]), move || Ok(finish(&model, &tokens, &[])))
            .await;
    }
    let input = job.inputs.swap_remove(0);
    let (bytes, adds) = (input.bytes(), job.add_special_tokens);
    let work = move |model: &TextModel| {
        let (text, is_raw) = match input {
            Input::Text(text) => (text, true),
            Input::Chat(chat) => (chat.render(&model.templates, None, None)?.prompt, false),
            Input::Tokens(tokens) => return Ok(finish(model, &tokens, &[])),
        };
        let too_long = || invalid(field, format!("may have at most {most} tokens. Send it in parts"));
        if model.surely_exceeds(&text, most)? {
            return Err(too_long());
        }
        let encoding = model.encode_with_offsets(&text, adds.unwrap_or(is_raw))?;
        (encoding.len() <= most)
            .then(|| finish(model, encoding.get_ids(), encoding.get_offsets()))
            .ok_or_else(too_long)
    };
    inference.with_text(job.adapter, &job.caller, report, bytes, work).await
}

/// Split a text or a chat into tokens
#[utoipa::path(post, path = "/tokenize", tag = "Native", request_body = TokenizeBody, responses(
    (status = 200, description = "The tokens", body = Tokenized),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(super) async fn tokenize(
    State(app): AppState,
    Extension(report): ItsReport,
    mut body: JsonBody,
) -> Result<Response> {
    let request: TokenizeRequest = body.parse()?;
    let chat = (!body.json["messages"].is_null())
        .then(|| read_conversation(&mut body, &app.settings))
        .transpose()?;
    let (field, input) = match (request.inputs, request.prompt, chat) {
        (Some(text), None, None) => ("inputs", Input::Text(text)),
        (None, Some(text), None) => ("prompt", Input::Text(text)),
        (None, None, Some(chat)) => ("messages", Input::Chat(chat.into())),
        _ => return Err(invalid("inputs", "is required, or else just one of `prompt` and `messages`")),
    };
    let (caller, fields) = (body.into_caller(), request.parameters.unwrap_or_default());
    let adapter = choose_adapter(&app.info.model_id, request.model, fields, caller.bearer_token)?;
    let max_model_len = app.inference.limits.max_total_tokens;
    let job = Job {
        inputs: vec![input],
        adapter,
        caller: caller.identity,
        add_special_tokens: request.add_special_tokens,
        fields: FieldNames { input: field, ..FieldNames::default() },
        ..Job::default()
    };
    let response = with_tokens(&app, job, report, move |model, ids, offsets| {
        let offsets = offsets.iter().copied().chain(std::iter::repeat((0, 0)));
        let span = |(&id, (start, stop))| TokenSpan { id, text: model.piece(id), start, stop };
        let pieces = || ids.iter().map(|&id| model.piece(id)).collect();
        let tokenized = match field {
            "inputs" => Tokenized::Spans(ids.iter().zip(offsets).map(span).collect()),
            _ => {
                let token_strs = (request.return_token_strs == Some(true)).then(pieces);
                Tokenized::Ids { count: ids.len(), max_model_len, tokens: ids.into(), token_strs }
            }
        };
        Json(tokenized).into_response()
    });
    response.await
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeRequest {
    tokens: Vec<u32>,
    model: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Detokenized {
    prompt: String,
}

/// Turn token ids into text
#[utoipa::path(post, path = "/detokenize", tag = "vLLM", request_body = DetokenizeRequest, responses(
    (status = 200, description = "The text, with special tokens", body = Detokenized),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(super) async fn detokenize(
    State(app): AppState,
    Extension(report): ItsReport,
    body: JsonBody,
) -> Result<Response> {
    let DetokenizeRequest { tokens, model } = body.parse()?;
    check_entries("tokens", tokens.len().max(1), MAX_TOKENIZED.max(app.inference.limits.max_total_tokens))?;
    let caller = body.into_caller();
    let adapter = choose_adapter(&app.info.model_id, model, AdapterFields::default(), caller.bearer_token)?;
    let bytes = size_of_val(tokens.as_slice());
    let response = app.inference.with_text(adapter, &caller.identity, report, bytes, move |model| {
        check_ids("tokens", &tokens, model)?;
        Ok(Json(Detokenized { prompt: model.decode(&tokens)? }).into_response())
    });
    response.await
}
