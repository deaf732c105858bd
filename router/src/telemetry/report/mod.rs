//! What is learned about a request on its way. However it ends, the last holder of its report
//! turns that into one log line, its counts and its span.

mod ending;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request};
use axum::http::{Method, StatusCode};
use opentelemetry_sdk::trace::SdkTracer;

use super::Span;
use super::metrics::{self, PerAdapter};
use crate::types::AdapterName;
use crate::types::error::RequestError;
use crate::types::identity::CallerName;
use crate::types::options::TelemetryOptions;
use crate::types::proto::Task;

/// Of a caller's text in a log line or a span.
const MAX_NAME_BYTES: usize = 256;
const MAX_TEXT_BYTES: usize = 8192;

/// The parts of a request's time, in their order.
#[derive(Clone, Copy)]
pub enum Stage {
    Adapter,
    Validation,
    Queue,
    Prefill,
    Decode,
}

impl Stage {
    fn name(self) -> &'static str {
        ["adapter", "validation", "queue", "prefill", "decode"][self as usize]
    }
}

pub struct Reporter {
    tracer: Option<SdkTracer>,
    per_adapter: Option<Arc<PerAdapter>>,
    log_prompts: bool,
}

#[derive(Clone)]
pub struct Report(Arc<Record>);

struct Record {
    id: String,
    method: String,
    path: String,
    /// Probes, scrapes and pages: they are not traced, and their successes are logged at the debug level.
    is_routine: bool,
    arrived: Instant,
    span: Span,
    per_adapter: Option<Arc<PerAdapter>>,
    log_prompts: bool,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    /// Whether it is among `lorax_request_count`.
    is_counted: bool,
    caller: Option<CallerName>,
    task: Option<Task>,
    status: Option<StatusCode>,
    is_stream: bool,
    has_result: bool,
    error: Option<RequestError>,
    adapter: Option<AdapterName>,
    digest: Option<String>,
    /// What an operator gave to an adapter or took away.
    lora_name: Option<String>,
    prompt_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    generated_tokens: Option<usize>,
    finish: Option<&'static str>,
    prompt: Option<String>,
    output: Option<String>,
    stages: [Option<Duration>; 5],
    first_token: Option<Duration>,
}

/// Times a stage until it is dropped, so a request that ends there still shows where its time went.
pub struct Stopwatch {
    pub span: Span,
    stage: Stage,
    started: Instant,
    report: Report,
}

impl Reporter {
    pub fn new(options: &TelemetryOptions, tracer: Option<SdkTracer>) -> Self {
        let per_adapter = (options.adapter_metrics > 0).then(|| PerAdapter::new(options.adapter_metrics));
        Self { tracer, per_adapter: per_adapter.map(Arc::new), log_prompts: options.log_prompts }
    }

    pub fn begin(&self, id: &str, request: &Request) -> Report {
        let is_routine = [Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method());
        let span = self.tracer.as_ref().filter(|_| request.method() == Method::POST).map(|tracer| {
            // Only a route's own path, so that callers cannot make up names.
            let route = request.extensions().get::<MatchedPath>().map(|route| route.as_str().to_owned());
            let name = route.as_ref().map_or_else(|| "POST".into(), |route| format!("POST {route}"));
            let span = Span::for_request(tracer, name, request.headers());
            span.set("http.route", route);
            span
        });
        Report(Arc::new(Record {
            id: id.into(),
            method: clipped(request.method().as_str(), MAX_NAME_BYTES),
            path: clipped(request.uri().path(), MAX_NAME_BYTES),
            is_routine,
            arrived: Instant::now(),
            span: span.unwrap_or_default(),
            per_adapter: self.per_adapter.clone(),
            log_prompts: self.log_prompts,
            facts: Mutex::default(),
        }))
    }
}

impl Report {
    fn facts(&self) -> MutexGuard<'_, Facts> {
        self.0.facts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn span(&self) -> &Span {
        &self.0.span
    }

    pub fn count(&self) {
        self.facts().is_counted = true;
        metrics::count_request();
    }

    pub fn time(&self, stage: Stage) -> Stopwatch {
        let span = self.0.span.child(stage.name());
        Stopwatch { span, stage, started: Instant::now(), report: self.clone() }
    }

    pub fn note_stage(&self, stage: Stage, start: Instant, end: Instant) {
        self.0.span.add_past_child(stage.name(), start, end);
        self.facts().stages[stage as usize] = Some(end - start);
    }

    pub fn note_caller(&self, caller: CallerName) {
        self.facts().caller = Some(caller);
    }

    pub fn note_work(&self, task: Task, adapter: Option<AdapterName>) {
        let mut facts = self.facts();
        (facts.task, facts.adapter) = (Some(task), adapter);
    }

    pub fn note_lora_name(&self, name: &str) {
        self.facts().lora_name = Some(name.into());
    }

    pub fn note_digest(&self, digest: &str) {
        self.facts().digest = Some(digest.into());
    }

    pub fn note_prompt(&self, text: &str) {
        self.facts().prompt = self.0.log_prompts.then(|| clipped(text, MAX_TEXT_BYTES));
    }

    pub fn note_prompt_tokens(&self, count: usize) {
        self.facts().prompt_tokens = Some(count);
        metrics::count_prompt_tokens(count);
    }

    pub fn note_cached_tokens(&self, count: usize) {
        self.facts().cached_tokens = Some(count);
    }

    pub fn note_first_token(&self) {
        let waited = self.0.arrived.elapsed();
        self.facts().first_token = Some(waited);
        metrics::observe_first_token(waited);
    }

    pub fn note_output(&self, tokens: usize, text: &str, finish: Option<&'static str>) {
        let mut facts = self.facts();
        (facts.generated_tokens, facts.finish) = (Some(tokens), finish);
        facts.output = self.0.log_prompts.then(|| clipped(text, MAX_TEXT_BYTES));
    }

    pub fn note_result(&self) {
        self.facts().has_result = true;
    }

    /// From here on, the status does not say how it ended.
    pub fn note_stream(&self) {
        self.facts().is_stream = true;
    }

    pub fn note_status(&self, status: StatusCode) {
        self.facts().status = Some(status);
    }

    pub fn note_error(&self, error: RequestError) {
        self.facts().error = Some(error);
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        self.report.facts().stages[self.stage as usize] = Some(self.started.elapsed());
    }
}

fn clipped(text: &str, most_bytes: usize) -> String {
    if text.len() <= most_bytes {
        return text.into();
    }
    format!("{}…", &text[..text.floor_char_boundary(most_bytes)])
}
