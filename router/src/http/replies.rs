//! What the APIs' replies share: headers, JSON bodies and event streams.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde::Serialize;
use serde_json::Value;

use crate::inference::{Generation, Piece};
use crate::telemetry::Report;
use crate::types::AdapterName;
use crate::types::error::{RequestError, Result};
use crate::types::stats::Timings;

pub const KEEP_ALIVE_PERIOD: Duration = Duration::from_secs(15);

pub struct Headers(HeaderMap);

impl Headers {
    pub fn new(model_id: &str, adapter: Option<&AdapterName>, input_characters: usize) -> Self {
        let mut headers = Self(HeaderMap::new());
        // LoRAX sends this value whatever the device.
        headers.set_text("x-compute-type", "gpu+optimized");
        headers.0.insert("x-compute-characters", input_characters.into());
        headers.set_text("x-model-id", model_id);
        if let Some(adapter) = adapter {
            headers.set_text("x-adapter-id", &adapter.id);
            headers.set_text("x-adapter-source", &adapter.source);
        }
        headers
    }

    pub fn of(model_id: &str, generation: &Generation) -> Self {
        let prompts = generation.outputs.iter().step_by(generation.copies);
        let characters = prompts.map(|output| output.prompt.text.chars().count()).sum();
        Self::new(model_id, generation.adapter_name(), characters).with_digest(generation.adapter_digest())
    }

    /// For a generation of one sequence that has ended.
    pub fn with_result(self, generation: &Generation) -> Self {
        let output = &generation.outputs[0];
        self.with_tokens(
            generation.timings(),
            output.prompt.tokens.len(),
            output.token_count,
            output.skipped_count,
        )
    }

    pub fn with_digest(mut self, digest: Option<&str>) -> Self {
        if let Some(digest) = digest {
            self.set_text("x-adapter-digest", digest);
        }
        self
    }

    pub fn with_timings(mut self, timings: Timings) -> Self {
        self.set_time("x-compute-time", timings.total());
        self.set_time("x-total-time", timings.total());
        self.set_time("x-validation-time", timings.validation);
        self.set_time("x-queue-time", timings.queue);
        self.set_time("x-inference-time", timings.inference);
        self
    }

    pub fn with_tokens(mut self, timings: Timings, prompt: usize, generated: usize, skipped: usize) -> Self {
        let after_first = timings.total().saturating_sub(timings.first_result);
        self.set_time("x-time-per-token", timings.inference / generated.max(1) as u32);
        self.set_time("x-time-to-first-token", timings.first_result);
        self.set_time("x-time-per-output-token", after_first / generated.saturating_sub(1).max(1) as u32);
        self.0.insert("x-prompt-tokens", prompt.into());
        self.0.insert("x-generated-tokens", generated.into());
        self.0.insert("x-skipped-tokens", skipped.into());
        self.0.insert("x-total-tokens", (prompt + generated).into());
        self.with_timings(timings)
    }

    fn set_time(&mut self, name: &'static str, time: Duration) {
        self.0.insert(name, (time.as_millis() as u64).into());
    }

    /// Whatever is not printable ASCII is percent-encoded.
    fn set_text(&mut self, name: &'static str, text: &str) {
        if let Ok(value) = HeaderValue::try_from(utf8_percent_encode(text, CONTROLS).to_string()) {
            self.0.insert(name, value);
        }
    }
}

/// A reply with top logprobs or embeddings runs to megabytes, so it is written on another thread.
pub async fn json(headers: Headers, body: impl Serialize + Send + 'static) -> Response {
    json_of(headers, || body).await
}

pub async fn json_of<Body: Serialize>(
    headers: Headers,
    body: impl FnOnce() -> Body + Send + 'static,
) -> Response {
    let response = tokio::task::spawn_blocking(move || (headers.0, Json(body())).into_response()).await;
    response.unwrap_or_else(|_| StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

pub fn json_event(data: impl Serialize) -> Event {
    Event::default().json_data(data).expect("replies have string keys, so they serialize")
}

/// An event that is named after its `type`.
pub fn typed_event(data: &Value) -> Event {
    Event::default().event(data["type"].as_str().unwrap_or_default()).data(data.to_string())
}

/// The events that `render` makes of each piece. An error is the last item.
pub fn events(
    generation: Generation,
    render: impl FnMut(&Generation, Piece) -> Vec<Event> + Send,
) -> impl Stream<Item = Result<Event>> + Send {
    let batches = stream::try_unfold((generation, render), |(mut generation, mut render)| async move {
        let events = generation.next().await?.map(|piece| render(&generation, piece));
        Ok(events.map(|events| (events, (generation, render))))
    });
    batches.map_ok(|events| stream::iter(events).map(Ok)).try_flatten()
}

pub fn event_stream<ErrorBody: Serialize + 'static>(
    headers: Headers,
    events: impl Stream<Item = Result<Event>> + Send + 'static,
    error_body: fn(RequestError) -> ErrorBody,
    report: Report,
) -> Response {
    report.note_stream();
    let last_event = move |error: RequestError| {
        report.note_error(error.clone());
        json_event(error_body(error))
    };
    respond_with(headers, events.map(move |event| event.unwrap_or_else(&last_event)))
}

/// Turns a generation into an API's events.
pub trait EventWriter: Send + 'static {
    fn piece(&mut self, generation: &Generation, piece: Piece) -> Vec<Event>;
    /// The stream's last events.
    fn failure(&mut self, generation: &Generation, error: RequestError) -> Vec<Event>;
}

/// `first` are sent before any token has come.
pub fn written_stream(
    headers: Headers,
    generation: Generation,
    writer: impl EventWriter,
    first: Vec<Event>,
) -> Response {
    generation.report().note_stream();
    let batches = stream::unfold(Some((generation, writer)), |state| async move {
        let (mut generation, mut writer) = state?;
        match generation.next().await {
            Ok(piece) => Some((writer.piece(&generation, piece?), Some((generation, writer)))),
            Err(error) => {
                generation.report().note_error(error.clone());
                Some((writer.failure(&generation, error), None))
            }
        }
    });
    respond_with(headers, stream::iter(first).chain(batches.flat_map(stream::iter)))
}

fn respond_with(mut headers: Headers, events: impl Stream<Item = Event> + Send + 'static) -> Response {
    headers.set_text("x-accel-buffering", "no");
    let events = Sse::new(events.map(Ok::<_, Infallible>));
    (headers.0, events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE_PERIOD))).into_response()
}
