//! Sends spans to `--otlp-endpoint` in batches, on threads that no request waits for.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use tokio::runtime::Runtime;
use tonic::transport::{Certificate, ClientTlsConfig};

use super::metrics;
use crate::types::options::TelemetryOptions;

/// How long the last spans may hold up a stop.
const FLUSH_TIME: Duration = Duration::from_secs(2);

pub struct Collector {
    provider: SdkTracerProvider,
    runtime: Runtime,
}

impl Collector {
    /// It does not wait for the collector, which may come later or never.
    pub fn connect(options: &TelemetryOptions) -> Result<Option<Self>> {
        let Some(endpoint) = &options.otlp_endpoint else { return Ok(None) };
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let mut exporter = opentelemetry_otlp::SpanExporter::builder().with_tonic().with_endpoint(endpoint);
        if endpoint.starts_with("https:") {
            exporter = exporter.with_tls_config(trusted_roots(options)?);
        }
        let exporter = runtime.block_on(async { exporter.build() }).context("cannot use --otlp-endpoint")?;
        let resource = Resource::builder()
            .with_service_name(unless_empty(&options.service_name).unwrap_or("graft-router").to_owned())
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(Watched { exporter, is_failing: AtomicBool::new(false) })
            .with_resource(resource.build());
        Ok(Some(Self { provider: provider.build(), runtime }))
    }

    pub fn tracer(&self) -> SdkTracer {
        self.provider.tracer("graft")
    }

    pub fn close(self) {
        // A failed export has been logged already.
        let _ = self.provider.shutdown_with_timeout(FLUSH_TIME);
        self.runtime.shutdown_background();
    }
}

fn trusted_roots(options: &TelemetryOptions) -> Result<ClientTlsConfig> {
    let Some(path) = unless_empty(&options.otlp_certificate) else {
        return Ok(ClientTlsConfig::new().with_native_roots());
    };
    let pem =
        std::fs::read(path).with_context(|| format!("cannot read OTEL_EXPORTER_OTLP_CERTIFICATE, {path}"))?;
    Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
}

/// OpenTelemetry's variables count as unset when they are empty.
fn unless_empty(variable: &Option<String>) -> Option<&str> {
    variable.as_deref().filter(|value| !value.is_empty())
}

/// Logs when exports begin to fail and when they work again, and nothing in between.
#[derive(Debug)]
struct Watched {
    exporter: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Watched {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let spans = batch.len();
        let outcome = self.exporter.export(batch).await;
        metrics::count_exported_spans(spans, outcome.is_ok());
        match (&outcome, self.is_failing.swap(outcome.is_err(), Ordering::Relaxed)) {
            (Err(error), false) => {
                tracing::warn!(cause = error.to_string(), "spans are dropped until --otlp-endpoint answers");
            }
            (Ok(()), true) => tracing::info!("--otlp-endpoint takes spans again"),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.exporter.set_resource(resource);
    }
}
