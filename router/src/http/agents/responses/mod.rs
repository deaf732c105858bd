//! `/v1/responses`. It stores nothing, so each request has the whole conversation.

mod reply;
mod request;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;

use self::reply::ResponseWriter;
use self::request::ResponsesRequest;
use crate::http::AppState;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::openai::request::{Delivery, SharedFields};
use crate::http::replies::{self, Headers};
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::types::error::Result;

/// Write the assistant's next items
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesRequest, responses(
    (status = 200, description = "OpenAI's response object, or its events",
        content((Object = "application/json"), (Object = "text/event-stream"))),
    (status = "4XX", description = "The request is refused", body = OpenAiErrorBody),
))]
pub(in crate::http) async fn respond(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Response, OpenAiError> {
    let body = body?;
    SharedFields::check(&body)?;
    let request: ResponsesRequest = body.parse()?;
    let (delivery, echo) = (request.shared.delivery(), reply::settings_of(&body.json));
    let (job, logprobs) = request.into_job(&app.settings, body.into_caller())?;
    let mut generation = app.inference.generate(job, report).await?;
    let headers = Headers::of(&app.info.model_id, &generation);
    let mut writer = ResponseWriter::new(echo, app.name_of(generation.adapter_name()), &generation, logprobs);
    if delivery != Delivery::Whole {
        let first = writer.opening_events();
        return Ok(replies::written_stream(headers, generation, writer, first));
    }
    while let Some(piece) = generation.next().await? {
        writer.take(&generation, piece);
    }
    Ok(replies::json(headers.with_result(&generation), writer.result(&generation)).await)
}
