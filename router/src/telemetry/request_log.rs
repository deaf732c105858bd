//! Posts each finished generation to `REQUEST_LOGGER_URL`, without ever delaying a request.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::{Client, Url};
use serde_json::json;
use tokio::sync::Semaphore;

const MAX_OPEN_POSTS: usize = 256;
const POST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct RequestLog {
    client: Client,
    url: Url,
    model_id: String,
    open_posts: Arc<Semaphore>,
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
        Ok(Some(Self { client, url, model_id: model_id.into(), open_posts }))
    }

    /// The address without the parts that may hold credentials.
    pub fn public_url(&self) -> String {
        self.url.origin().ascii_serialization() + self.url.path()
    }

    pub fn post(&self, tokens: usize, adapter_id: &str, input: &str, output: &str) {
        let Ok(place) = self.open_posts.clone().try_acquire_owned() else {
            tracing::warn!("the request logger is too slow, so a record was dropped");
            return;
        };
        let record = json!({
            "tokens": tokens,
            "adapter_id": adapter_id,
            "input": input,
            "output": output,
            "model_id": self.model_id,
        });
        let post = self.client.post(self.url.clone()).json(&record).send();
        tokio::spawn(async move {
            if let Err(error) = post.await.and_then(reqwest::Response::error_for_status) {
                tracing::warn!("the request logger did not take a record: {}", error.without_url());
            }
            drop(place);
        });
    }
}
