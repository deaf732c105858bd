//! The router's calls to the store, which the launcher replaces when it dies or freezes.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use super::loader::adapter_failure;
use crate::telemetry::{Span, metrics};
use crate::types::error::{ErrorKind, RequestError, Result};
use crate::types::proto::store_client::StoreClient;
use crate::types::proto::{
    AdapterLocation, CacheUse, CheckedImage, DescribeCacheRequest, HeldAdapters, ImageLocation,
    StoredAdapter, is_broken_connection, unix_endpoint,
};

/// How long a request waits for the launcher to replace a store that died.
const RESTART_TIME: Duration = Duration::from_secs(30);
const RETRY_PERIOD: Duration = Duration::from_millis(200);
const PING_PERIOD: Duration = Duration::from_secs(1);
const SILENCE_TIME: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Store {
    client: StoreClient<Channel>,
    /// Since when a ping has been waiting for its answer.
    unanswered_since: Arc<Mutex<Option<Instant>>>,
}

impl Store {
    pub fn connect(socket: &Path) -> anyhow::Result<Self> {
        let client = StoreClient::new(unix_endpoint(socket)?.connect_lazy());
        let store = Self { client, unanswered_since: Arc::default() };
        tokio::spawn(store.clone().ping_for_ever());
        Ok(store)
    }

    pub fn is_silent(&self) -> bool {
        let since = *self.unanswered_since.lock().unwrap_or_else(PoisonError::into_inner);
        since.is_some_and(|since| since.elapsed() > SILENCE_TIME)
    }

    pub async fn fetch(&self, location: AdapterLocation, parent: &Span) -> Result<StoredAdapter> {
        let span = parent.call("fetch adapter");
        let call = || async { self.client.clone().fetch_adapter(span.grpc_request(location.clone())).await };
        through_restarts(call).await.map_err(failure)
    }

    /// A fault of the image's is a `Validation` error, whose message lacks its subject.
    pub async fn check_image(&self, location: ImageLocation, parent: &Span) -> Result<CheckedImage> {
        let span = parent.call("check image");
        let call = || async { self.client.clone().check_image(span.grpc_request(location.clone())).await };
        through_restarts(call).await.map_err(|status| match status.code() {
            Code::InvalidArgument => ErrorKind::Validation.because(status.message()),
            _ => failure(status),
        })
    }

    pub async fn describe(&self) -> Result<CacheUse> {
        let described = self.client.clone().describe_cache(DescribeCacheRequest {}).await;
        described.map(tonic::Response::into_inner).map_err(failure)
    }

    /// A failure is left to the next call.
    pub async fn hold(&self, digests: Vec<String>) {
        let _ = self.client.clone().hold_adapters(HeldAdapters { digests }).await;
    }

    async fn ping_for_ever(self) {
        loop {
            self.set_unanswered_since(Some(Instant::now()));
            let disk = loop {
                match self.describe().await {
                    Ok(disk) => break disk,
                    Err(_) => tokio::time::sleep(RETRY_PERIOD).await,
                }
            };
            self.set_unanswered_since(None);
            metrics::set_disk_tier(disk);
            tokio::time::sleep(PING_PERIOD).await;
        }
    }

    fn set_unanswered_since(&self, since: Option<Instant>) {
        *self.unanswered_since.lock().unwrap_or_else(PoisonError::into_inner) = since;
    }
}

async fn through_restarts<T, Call: Future<Output = Result<Response<T>, Status>>>(
    call: impl Fn() -> Call,
) -> Result<T, Status> {
    let mut lost_at = None;
    loop {
        match call().await {
            Err(status)
                if is_broken_connection(&status)
                    && lost_at.get_or_insert_with(Instant::now).elapsed() < RESTART_TIME =>
            {
                tokio::time::sleep(RETRY_PERIOD).await;
            }
            outcome => return outcome.map(Response::into_inner),
        }
    }
}

fn failure(status: Status) -> RequestError {
    if is_broken_connection(&status) {
        return ErrorKind::Unavailable.because("the server's store of adapters is restarting. Retry shortly");
    }
    if status.code() != Code::Unavailable {
        return adapter_failure(status, ErrorKind::MissingAdapter);
    }
    let seconds = status.metadata().get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
    let retry_after = seconds.map(Duration::from_secs);
    RequestError { retry_after, ..ErrorKind::Unavailable.because(status.message()) }
}
