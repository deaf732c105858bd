//! LoRAX's routes for generating text.

pub(super) mod encoders;
mod request;
mod response;

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use futures_util::{FutureExt, TryFutureExt, future};

use self::request::{GenerateRequest, ReplyOptions};
use self::response::{GenerateResponse, StreamResponse};
use super::errors::{NativeErrorBody, native_body};
use super::replies::{self, Headers};
use super::{App, AppState};
use crate::http::fields::adapter::AdapterFields;
use crate::http::fields::controls::SamplingControls;
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::inference::{Generation, Job};
use crate::telemetry::Report;
use crate::types::error::Result;

/// A request whose body has parsed.
struct Call {
    app: Arc<App>,
    report: Report,
    /// A stream reports a broken rule as an event, so the failure is kept for later.
    job: Result<Job>,
    reply: ReplyOptions,
    headers: Headers,
    stream: bool,
}

impl Call {
    /// If `stream` is unset, the body decides.
    fn read(app: Arc<App>, report: Report, body: JsonBody, stream: Option<bool>) -> Result<Self> {
        body.check_parameters::<AdapterFields>()?;
        body.check_parameters::<SamplingControls>()?;
        let request: GenerateRequest = body.parse()?;
        let stream = stream.or(request.stream).unwrap_or(false);
        let mut parameters = request.parameters.unwrap_or_default();
        let reply = parameters.reply_options(&request.inputs);
        let characters = request.inputs.chars().count();

        let choice = std::mem::take(&mut parameters.adapter).into_choice(None);
        let name = choice.as_ref().ok().and_then(|choice| app.inference.adapters.name(choice));
        let job = choice.and_then(|mut adapter| {
            let caller = body.into_caller();
            adapter.token = adapter.token.or(caller.bearer_token.clone());
            let (limits, takes_images) = (&app.inference.limits, app.inference.images.is_some());
            Ok(Job { adapter, ..parameters.into_job(request.inputs, stream, limits, takes_images, &caller)? })
        });
        let headers = Headers::new(&app.info.model_id, name.as_ref(), characters);
        Ok(Self { app, report, job, reply, headers, stream })
    }

    async fn finish(self) -> Result<(Headers, GenerateResponse)> {
        let mut generation = self.app.inference.generate(self.job?, self.report).await?;
        let tokens = generation.finish().await?;
        let mut others: Vec<_> = generation.outputs.iter().zip(tokens).collect();
        others.sort_by(|(a, _), (b, _)| b.mean_logprob().total_cmp(&a.mean_logprob()));
        let best = others.remove(0);
        let headers = self.headers.with_digest(generation.adapter_digest()).with_tokens(
            generation.timings(),
            best.0.prompt.tokens.len(),
            best.0.token_count,
            best.0.skipped_count,
        );
        Ok((headers, self.reply.response(best, others.into_iter(), &generation.vocabulary)))
    }

    async fn into_stream(self) -> Response {
        let Self { app, report, job, reply, mut headers, .. } = self;
        let for_the_job = report.clone();
        let mut starting = Box::pin(async move { app.inference.generate(job?, for_the_job).await });
        // The headers wait for the adapter's digest, but not so long that the stream seems dead.
        let started = match tokio::time::timeout(replies::KEEP_ALIVE_PERIOD, &mut starting).await {
            Ok(started) => {
                headers = headers.with_digest(started.as_ref().ok().and_then(Generation::adapter_digest));
                future::ready(started).left_future()
            }
            Err(_) => starting.right_future(),
        };
        let events = started.map_ok(|generation| {
            replies::events(generation, move |generation, piece| {
                vec![replies::json_event(reply.event(generation, piece))]
            })
        });
        replies::event_stream(headers, events.try_flatten_stream(), native_body, report)
    }
}

/// Generate text
#[utoipa::path(post, path = "/generate", tag = "Native", request_body = GenerateRequest, responses(
    (status = 200, description = "The text", body = GenerateResponse),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(super) async fn generate(
    State(app): AppState,
    Extension(report): ItsReport,
    body: JsonBody,
) -> Result<Response> {
    let (headers, response) = Call::read(app, report, body, Some(false))?.finish().await?;
    Ok(replies::json(headers, response).await)
}

/// Generate text, token by token
#[utoipa::path(post, path = "/generate_stream", tag = "Native", request_body = GenerateRequest, responses(
    (status = 200, description = "An event for each token, or one with an error", body = StreamResponse,
        content_type = "text/event-stream"),
    (status = "4XX", description = "The body does not parse", body = NativeErrorBody),
))]
pub(super) async fn generate_stream(
    State(app): AppState,
    Extension(report): ItsReport,
    body: JsonBody,
) -> Result<Response> {
    Ok(Call::read(app, report, body, Some(true))?.into_stream().await)
}

/// Generate text, as a stream if `stream` is true
#[utoipa::path(post, path = "/", tag = "Native", request_body = GenerateRequest, responses(
    (status = 200, description = "A list of one reply, or events", content(
        (Vec<GenerateResponse> = "application/json"), (StreamResponse = "text/event-stream"))),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(super) async fn generate_or_stream(
    State(app): AppState,
    Extension(report): ItsReport,
    body: JsonBody,
) -> Result<Response> {
    let call = Call::read(app, report, body, None)?;
    if call.stream {
        return Ok(call.into_stream().await);
    }
    let (headers, response) = call.finish().await?;
    Ok(replies::json(headers, [response]).await)
}

/// SageMaker's name for `POST /`
#[utoipa::path(post, path = "/invocations", tag = "Native", request_body = GenerateRequest, responses(
    (status = 200, description = "A list of one reply, or events", content(
        (Vec<GenerateResponse> = "application/json"), (StreamResponse = "text/event-stream"))),
    (status = "4XX", description = "The request is refused", body = NativeErrorBody),
))]
pub(super) async fn invocations(app: AppState, report: ItsReport, body: JsonBody) -> Result<Response> {
    generate_or_stream(app, report, body).await
}
