//! How a request ended, for the log, the metrics and its trace.

use std::sync::PoisonError;
use std::time::Duration;

use tracing::Level;

use super::{Facts, MAX_NAME_BYTES, MAX_TEXT_BYTES, Record, Stage, clipped};
use crate::telemetry::metrics;
use crate::types::error::ErrorKind;
use crate::types::proto::Task;

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Ok,
    /// The caller can mend it, or try again.
    Refused,
    Failed,
    /// The caller left, or the server stopped.
    Cancelled,
}

impl Outcome {
    fn name(self) -> &'static str {
        ["ok", "refused", "failed", "cancelled"][self as usize]
    }
}

impl Facts {
    fn outcome(&self) -> Outcome {
        match (self.error.as_ref().map(|error| error.kind), self.status) {
            (Some(ErrorKind::Generation | ErrorKind::Incomplete | ErrorKind::Unavailable), _) => {
                Outcome::Failed
            }
            (Some(ErrorKind::Aborted), _) => Outcome::Cancelled,
            (Some(_), _) => Outcome::Refused,
            (None, Some(status)) if status.is_server_error() => Outcome::Failed,
            (None, Some(status)) if status.is_client_error() => Outcome::Refused,
            _ if self.has_result => Outcome::Ok,
            (None, Some(_)) if !self.is_stream => Outcome::Ok,
            _ if std::thread::panicking() => Outcome::Failed,
            _ => Outcome::Cancelled,
        }
    }

    /// LoRAX's values of `err`, where it has one.
    fn error_name(&self) -> Option<&'static str> {
        let lacks_its_adapter = self.adapter.is_some() && self.digest.is_none();
        Some(match self.error.as_ref()?.kind {
            ErrorKind::NoSuchRoute => "not_found",
            ErrorKind::Unauthorized | ErrorKind::Forbidden => "unauthorized",
            ErrorKind::Unhealthy => "unhealthy",
            ErrorKind::WrongMethod
            | ErrorKind::NotJson
            | ErrorKind::BodyTooLarge
            | ErrorKind::BodyTooSlow
            | ErrorKind::WrongContentType => "bad_request",
            ErrorKind::Validation | ErrorKind::ContextLength | ErrorKind::Tool => "validation",
            ErrorKind::Template | ErrorKind::MissingTemplateVariable => "template",
            ErrorKind::MissingAdapter => "download_adapter",
            ErrorKind::Unservable | ErrorKind::Generation if lacks_its_adapter => "load_adapter",
            ErrorKind::Unservable | ErrorKind::Generation => match self.task {
                Some(Task::Embed | Task::EmbedTokens) => "embedding_failure",
                Some(Task::Classify | Task::ClassifyTokens) => "classification_failure",
                Some(Task::Generate) | None => "generation",
            },
            ErrorKind::Overloaded => "overloaded",
            ErrorKind::Unavailable => "unavailable",
            ErrorKind::Incomplete => "incomplete",
            ErrorKind::Aborted => "aborted",
        })
    }

    fn adapter_id(&self) -> Option<String> {
        self.adapter.as_ref().map(|name| clipped(&name.id, MAX_NAME_BYTES))
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let facts = std::mem::take(self.facts.get_mut().unwrap_or_else(PoisonError::into_inner));
        let outcome = facts.outcome();
        self.count(&facts, outcome);
        self.log(&facts, outcome);
        self.describe_span(&facts, outcome);
    }
}

impl Record {
    fn count(&self, facts: &Facts, outcome: Outcome) {
        if !facts.is_counted {
            return;
        }
        match outcome {
            Outcome::Ok => metrics::count_success(),
            Outcome::Cancelled => metrics::count_failure("dropped"),
            Outcome::Refused | Outcome::Failed => {
                metrics::count_failure(facts.error_name().unwrap_or("incomplete"));
            }
        }
        let tokens = [facts.prompt_tokens, facts.generated_tokens].map(Option::unwrap_or_default);
        if let Some(caller) = &facts.caller {
            metrics::count_by_caller(caller, outcome.name(), tokens);
        }
        if let (Some(per_adapter), Some(_)) = (&self.per_adapter, facts.task) {
            let id = facts.adapter.as_ref().map(|name| name.id.as_str());
            let label = per_adapter.label(id, facts.digest.is_some());
            let [queue, decode] = [Stage::Queue, Stage::Decode].map(|stage| facts.stages[stage as usize]);
            metrics::observe_by_adapter(label, outcome.name(), tokens, [facts.first_token, queue, decode]);
        }
    }

    fn log(&self, facts: &Facts, outcome: Outcome) {
        let milliseconds = |time: Duration| (time.as_secs_f64() * 1e4).round() / 10.0;
        let stage = |stage: Stage| facts.stages[stage as usize].map(milliseconds);
        let error = facts.error.as_ref();
        // A refusal's message may quote what the caller sent.
        let cause = error.filter(|_| outcome == Outcome::Failed || self.log_prompts);
        // `tracing` needs an event's level at compile time.
        macro_rules! line {
            ($level:expr) => {
                tracing::event!(
                    target: "graft_router::requests",
                    $level,
                    id = self.id,
                    method = self.method,
                    path = self.path,
                    status = facts.status.map(|status| status.as_u16()),
                    outcome = outcome.name(),
                    error = facts.error_name(),
                    field = error.and_then(|it| it.field.as_ref()).map(|it| self.loggable_field(it)),
                    cause = cause.map(|error| clipped(&error.message, MAX_TEXT_BYTES)),
                    caller = facts.caller.as_deref(),
                    lora_name = facts.lora_name.as_ref().map(|name| clipped(name, MAX_NAME_BYTES)),
                    adapter = facts.adapter_id(),
                    source = facts.adapter.as_ref().map(|name| clipped(&name.source, MAX_NAME_BYTES)),
                    digest = facts.digest,
                    prompt_tokens = facts.prompt_tokens,
                    cached_tokens = facts.cached_tokens,
                    generated_tokens = facts.generated_tokens,
                    finish = facts.finish,
                    total_ms = milliseconds(self.arrived.elapsed()),
                    first_token_ms = facts.first_token.map(milliseconds),
                    adapter_ms = stage(Stage::Adapter),
                    validation_ms = stage(Stage::Validation),
                    queue_ms = stage(Stage::Queue),
                    prefill_ms = stage(Stage::Prefill),
                    decode_ms = stage(Stage::Decode),
                    trace_id = self.span.trace_id(),
                    prompt = facts.prompt,
                    output = facts.output,
                    "request"
                )
            };
        }
        match outcome {
            Outcome::Failed => line!(Level::WARN),
            Outcome::Ok if self.is_routine => line!(Level::DEBUG),
            _ => line!(Level::INFO),
        }
    }

    /// Deeper in a field's path may be keys that the caller chose, as in a schema or `logit_bias`.
    fn loggable_field(&self, path: &str) -> String {
        let mut own = 0;
        for parent in ["parameters.", "merged_adapters."] {
            own += if path[own..].starts_with(parent) { parent.len() } else { 0 };
        }
        let depth = path[own..].find(['.', '[']).filter(|_| !self.log_prompts);
        clipped(depth.map_or(path, |end| &path[..own + end]), MAX_NAME_BYTES)
    }

    fn describe_span(&self, facts: &Facts, outcome: Outcome) {
        let span = &self.span;
        if !span.is_recorded() {
            return;
        }
        let number = |count: Option<usize>| count.map(|count| count as i64);
        span.set("http.request.method", Some(self.method.clone()));
        span.set("http.response.status_code", facts.status.map(|status| i64::from(status.as_u16())));
        span.set("error.type", facts.error_name());
        span.set("gen_ai.usage.input_tokens", number(facts.prompt_tokens));
        span.set("gen_ai.usage.output_tokens", number(facts.generated_tokens));
        span.set("graft.cached_tokens", number(facts.cached_tokens));
        span.set("graft.request_id", Some(self.id.clone()));
        span.set("graft.outcome", Some(outcome.name()));
        span.set("graft.adapter.id", facts.adapter_id());
        span.set("graft.adapter.digest", facts.digest.clone());
        if outcome == Outcome::Failed {
            span.fail(facts.error.as_ref().map_or("", |error| &error.message));
        }
    }
}
