//! A span of a request's trace. With no collector, or for a request that is not sampled, it is empty.

use std::collections::HashMap;
use std::time::{Instant, SystemTime};

use axum::http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanBuilder, SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;

/// The most that W3C's Trace Context asks a server to pass on.
const MAX_HEADER_BYTES: usize = 512;

/// It ends when its last clone is dropped.
#[derive(Clone, Default)]
pub struct Span(Option<(SdkTracer, Context)>);

impl Span {
    /// Continues the caller's trace if the headers name one.
    pub fn for_request(tracer: &SdkTracer, name: String, headers: &HeaderMap) -> Self {
        let header = |name: &str| {
            let value = headers.get(name)?.to_str().ok().filter(|value| value.len() <= MAX_HEADER_BYTES)?;
            Some((name.to_owned(), value.to_owned()))
        };
        let carrier: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
        let caller = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
        Self::start(tracer, SpanBuilder::from_name(name).with_kind(SpanKind::Server), &caller)
    }

    fn start(tracer: &SdkTracer, span: SpanBuilder, parent: &Context) -> Self {
        let context = parent.with_span(tracer.build_with_context(span, parent));
        let is_sampled = context.span().span_context().is_sampled();
        Self(is_sampled.then(|| (tracer.clone(), context)))
    }

    pub fn child(&self, name: &'static str) -> Self {
        self.child_of_kind(name, SpanKind::Internal)
    }

    /// For a call to another process.
    pub fn call(&self, name: &'static str) -> Self {
        self.child_of_kind(name, SpanKind::Client)
    }

    fn child_of_kind(&self, name: &'static str, kind: SpanKind) -> Self {
        let Some((tracer, context)) = &self.0 else { return Self::default() };
        Self::start(tracer, SpanBuilder::from_name(name).with_kind(kind), context)
    }

    pub fn add_past_child(&self, name: &'static str, start: Instant, end: Instant) {
        let Some((tracer, context)) = &self.0 else { return };
        let start_time = SystemTime::now() - start.elapsed();
        let span =
            tracer.build_with_context(SpanBuilder::from_name(name).with_start_time(start_time), context);
        context.with_span(span).span().end_with_timestamp(start_time + (end - start));
    }

    pub fn is_recorded(&self) -> bool {
        self.0.is_some()
    }

    pub fn set(&self, key: &'static str, value: Option<impl Into<Value>>) {
        if let (Some((_, context)), Some(value)) = (&self.0, value) {
            context.span().set_attribute(KeyValue::new(key, value));
        }
    }

    pub fn fail(&self, cause: &str) {
        if let Some((_, context)) = &self.0 {
            context.span().set_status(Status::error(cause.to_owned()));
        }
    }

    pub fn trace_id(&self) -> Option<String> {
        self.0.as_ref().map(|(_, context)| context.span().span_context().trace_id().to_string())
    }

    pub fn traceparent(&self) -> Option<String> {
        let (_, context) = self.0.as_ref()?;
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(context, &mut carrier);
        carrier.remove("traceparent")
    }

    /// The callee's span will be this one's child.
    pub fn grpc_request<T>(&self, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        if let Some(value) = self.traceparent().and_then(|value| value.parse().ok()) {
            request.metadata_mut().insert("traceparent", value);
        }
        request
    }
}
