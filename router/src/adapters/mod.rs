//! From an adapter's name to a copy that is installed on every shard.

mod loader;
mod residency;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tonic::transport::Channel;

use self::loader::{Loader, Pin, adapter_failure};
use self::residency::Budget;
use crate::error::{ErrorKind, RequestError, Result};
use crate::options::AdapterOptions;
use crate::proto::store_client::StoreClient;
use crate::proto::{AdapterLocation, unix_endpoint};
use crate::scheduler::InstalledAdapter;
use crate::shards::{Engine, Shards};

/// A request's adapter, as its caller gave it. Not `Debug`, so that tokens cannot reach a log.
#[derive(Clone, Default)]
pub struct AdapterChoice {
    pub id: Option<String>,
    pub source: Option<String>,
    pub token: Option<String>,
    /// An OpenAI client's API key, which is often a placeholder or meant for somebody else.
    pub api_key: Option<String>,
}

#[derive(Clone, PartialEq)]
pub struct AdapterName {
    pub id: String,
    pub source: String,
}

/// The adapter stays installed while any clone of its lease lives.
#[derive(Clone)]
pub struct Lease {
    pub name: AdapterName,
    pin: Arc<Pin>,
}

impl Lease {
    pub fn installed(&self) -> InstalledAdapter {
        self.pin.adapter.clone()
    }
}

pub struct Adapters {
    store: StoreClient<Channel>,
    loader: Loader,
    default_source: String,
    /// Loaded at the start. Every caller may use them.
    permanent: Vec<Lease>,
    /// For requests that name no adapter.
    fallback: Option<AdapterName>,
    dynamic: bool,
}

impl Adapters {
    pub async fn start(
        options: &AdapterOptions,
        shards: Arc<Shards>,
        engine: Engine,
    ) -> anyhow::Result<Self> {
        let budget = Budget {
            bytes: options.adapter_memory_bytes,
            adapters: options.max_active_adapters,
            cycle_time: options.adapter_cycle_time,
        };
        let name = |id: &String, source: &Option<String>| AdapterName {
            id: id.clone(),
            source: source.as_ref().unwrap_or(&options.default_adapter_source).to_lowercase(),
        };
        let mut adapters = Self {
            store: StoreClient::new(unix_endpoint(&options.store_socket)?.connect_lazy()),
            loader: Loader::start(budget, shards, engine),
            default_source: options.default_adapter_source.to_lowercase(),
            permanent: Vec::new(),
            fallback: options.default_adapter_id.as_ref().map(|id| name(id, &options.startup_adapter_source)),
            dynamic: options.dynamic_adapters,
        };
        let preloaded =
            options.preloaded_adapter_ids.iter().map(|id| name(id, &options.preloaded_adapter_source));
        for name in adapters.fallback.clone().into_iter().chain(preloaded) {
            let token =
                options.startup_hub_token.clone().filter(|token| name.source == "hub" && !token.is_empty());
            let lease = adapters.load(name, token, true).await?;
            adapters.permanent.push(lease);
        }
        Ok(adapters)
    }

    pub fn permanent_names(&self) -> impl Iterator<Item = &AdapterName> {
        self.permanent.iter().map(|lease| &lease.name)
    }

    /// The adapter that will serve this choice, or `None` for the base model.
    pub fn name(&self, choice: &AdapterChoice) -> Option<AdapterName> {
        let Some(id) = choice.id.as_deref().filter(|id| !matches!(*id, "" | "__base_model__")) else {
            return self.fallback.clone();
        };
        let source = match &choice.source {
            Some(source) => source.to_lowercase(),
            None => {
                let permanent = self.permanent_names().find(|name| name.id == id);
                permanent.map_or(&self.default_source, |name| &name.source).clone()
            }
        };
        Some(AdapterName { id: id.into(), source })
    }

    /// The store checks the caller's access every time, even if the adapter is resident.
    pub async fn lease(&self, choice: AdapterChoice) -> Result<Option<Lease>> {
        let Some(name) = self.name(&choice) else { return Ok(None) };
        if let Some(lease) = self.permanent.iter().find(|lease| lease.name == name) {
            return Ok(Some(lease.clone()));
        }
        if !self.dynamic {
            let cause = "it was not loaded at the start. Preload it, or start with --dynamic-adapters true";
            return Err(naming(&name, ErrorKind::MissingAdapter.because(cause)));
        }
        let api_key = choice.api_key.filter(|key| name.source != "hub" || key.starts_with("hf_"));
        self.load(name, choice.token.or(api_key), false).await.map(Some)
    }

    async fn load(&self, name: AdapterName, token: Option<String>, permanent: bool) -> Result<Lease> {
        let location = AdapterLocation { source: name.source.clone(), id: name.id.clone(), token };
        let pinned = async {
            let stored = self.store.clone().fetch_adapter(location).await;
            let stored = stored.map_err(|status| adapter_failure(status, ErrorKind::MissingAdapter))?;
            self.loader.pin(stored.into_inner(), permanent).await
        };
        let pin = pinned.await.map_err(|error| naming(&name, error))?;
        Ok(Lease { name, pin: Arc::new(pin) })
    }
}

/// Shards know an adapter by its digest only, so their errors lack the caller's name for it.
fn naming(name: &AdapterName, error: RequestError) -> RequestError {
    let quoted = format!("'{}'", name.id.escape_debug());
    if error.message.contains(&quoted) {
        return error;
    }
    error.kind.because(format!("Adapter {quoted} cannot be used: {error}"))
}
