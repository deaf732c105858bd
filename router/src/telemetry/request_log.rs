//! Posts each finished generation to `REQUEST_LOGGER_URL`, without ever delaying a request.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::Bytes;
use reqwest::{Client, StatusCode, Url, header};
use serde_json::json;
use tokio::sync::Semaphore;

use super::metrics;

const MAX_OPEN_POSTS: usize = 256;
const POST_TIMEOUT: Duration = Duration::from_secs(10);
/// For the records that are being posted, or wait for their turn or their next attempt.
const MAX_WAITING_BYTES: u32 = 64 << 20;
/// What a waiting record costs beside its text.
const TASK_BYTES: usize = 2048;
const RETRY_SECONDS: [u64; 5] = [1, 2, 8, 30, 60];
/// How long a stop waits for the last records.
const FLUSH_TIME: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct RequestLog {
    client: Client,
    url: Url,
    model_id: String,
    open_posts: Arc<Semaphore>,
    room: Arc<Semaphore>,
}

impl RequestLog {
    pub fn new(url: Option<&str>, model_id: &str) -> Result<Option<Self>> {
        let Some(url) = url.filter(|url| !url.is_empty()) else { return Ok(None) };
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.context("REQUEST_LOGGER_URL must be an http:// or https:// address")?;
        #[expect(deprecated, reason = "the default provider adds minutes of C to every build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client =
            Client::builder().timeout(POST_TIMEOUT).build().context("cannot use REQUEST_LOGGER_URL")?;
        let open_posts = Arc::new(Semaphore::new(MAX_OPEN_POSTS));
        let room = Arc::new(Semaphore::new(MAX_WAITING_BYTES as usize));
        Ok(Some(Self { client, url, model_id: model_id.into(), open_posts, room }))
    }

    /// The address without the parts that may hold credentials.
    pub fn public_url(&self) -> String {
        self.url.origin().ascii_serialization() + self.url.path()
    }

    pub fn post(&self, tokens: usize, adapter_id: &str, input: &str, output: &str) {
        let record = json!({
            "tokens": tokens,
            "adapter_id": adapter_id,
            "input": input,
            "output": output,
            "model_id": self.model_id,
        });
        let body = Bytes::from(record.to_string());
        let Ok(room) = self.room.clone().try_acquire_many_owned((body.len() + TASK_BYTES) as u32) else {
            return note_lost_record("too many records are waiting for it");
        };
        let log = self.clone();
        tokio::spawn(async move {
            if let Err(error) = log.deliver(body).await {
                note_lost_record(&error.without_url().to_string());
            }
            drop(room);
        });
    }

    /// Waits a moment for the records that are under way.
    pub async fn flush(&self) {
        if tokio::time::timeout(FLUSH_TIME, self.room.acquire_many(MAX_WAITING_BYTES)).await.is_err() {
            tracing::warn!("stopping before the request logger has taken every record");
        }
    }

    async fn deliver(&self, body: Bytes) -> reqwest::Result<()> {
        for seconds in RETRY_SECONDS {
            match self.send(body.clone()).await {
                Err(error) if was_not_taken(&error) => tokio::time::sleep(Duration::from_secs(seconds)).await,
                outcome => return outcome,
            }
        }
        self.send(body).await
    }

    async fn send(&self, body: Bytes) -> reqwest::Result<()> {
        let _turn = self.open_posts.acquire().await;
        let post = self.client.post(self.url.clone()).header(header::CONTENT_TYPE, "application/json");
        post.body(body).send().await?.error_for_status().map(drop)
    }
}

/// After any other failure the logger may have the record, and a second one could be billed twice.
fn was_not_taken(error: &reqwest::Error) -> bool {
    error.is_connect()
        || matches!(error.status(), Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE))
}

fn note_lost_record(cause: &str) {
    metrics::count_lost_record();
    tracing::warn!(cause, "the request logger did not take a record");
}
