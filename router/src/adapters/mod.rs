//! From an adapter's name to a copy that is installed on every shard.

mod files;
mod loader;
mod names;
mod names_file;
mod residency;
mod store;
#[cfg(test)]
mod tests;
mod waiting;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;

use self::files::Files;
use self::loader::{Loader, Pin};
use self::names::Names;
pub use self::names::{Named, Version};
pub use self::residency::{AdapterUse, Budget};
pub use self::store::Store;
use self::waiting::Waiting;
use crate::engine::Engine;
use crate::launcher::{self, Notes};
use crate::scheduler::InstalledAdapter;
use crate::shards::Shards;
use crate::telemetry::{Span, metrics};
use crate::text::{AdapterTokenizer, TextModels};
use crate::types::error::{ErrorKind, RequestError, Result};
use crate::types::identity::Identity;
use crate::types::options::AdapterOptions;
use crate::types::proto::{AdapterLocation, Head, Merge, StoredAdapter};
use crate::types::{AdapterHandle, AdapterName};

/// Well within the minute for which the store keeps whatever it has just handed out.
const HOLD_PERIOD: Duration = Duration::from_secs(5);

/// A request's adapter, as its caller gave it. Not `Debug`, so that tokens cannot reach a log.
#[derive(Clone, Default)]
pub struct AdapterChoice {
    pub id: Option<String>,
    /// In place of `id`: the ids, and all of the merge but its folders.
    pub merge: Option<(Vec<String>, Merge)>,
    pub source: Option<String>,
    /// The version that must serve the request.
    pub digest: Option<String>,
    pub token: Option<String>,
    /// An OpenAI client's API key, which is often a placeholder or meant for somebody else.
    pub api_key: Option<String>,
    /// Whether the id came as `model`, where a path needs no source.
    pub may_be_path: bool,
}

/// The adapter stays installed while any clone of its lease lives.
#[derive(Clone)]
pub struct Lease {
    pub name: AdapterName,
    pin: Arc<Pin>,
}

impl Lease {
    pub fn digest(&self) -> &str {
        &self.pin.files.digest
    }

    pub fn tokenizer(&self) -> Option<&AdapterTokenizer> {
        self.pin.loaded.text.as_ref()
    }

    /// `None` if it serves the base model's tasks.
    pub fn heads(&self) -> Option<&[Arc<Head>]> {
        Some(self.pin.loaded.heads.as_slice()).filter(|heads| !heads.is_empty())
    }

    fn medusa(&self) -> Option<AdapterHandle> {
        self.pin.loaded.has_medusa.then_some(self.pin.loaded.handle)
    }

    /// `None` for an activated adapter that this prompt does not invoke.
    pub fn installed(&self, prompt: &[u32]) -> Option<InstalledAdapter> {
        let start = match self.pin.loaded.invocation.as_slice() {
            [] => 0,
            invocation => prompt.windows(invocation.len()).rposition(|tokens| tokens == invocation)?,
        };
        Some(InstalledAdapter { handle: self.pin.loaded.handle, digest: self.digest().into(), start })
    }
}

pub struct Adapters {
    pub budget: Budget,
    pub names: Names,
    pub waiting: Waiting,
    pub store: Store,
    loader: Loader,
    default_source: String,
    /// For the adapters that the operator chose, and no others.
    hub_token: Option<String>,
    /// Loaded at the start. Every caller may use them.
    permanent: Vec<Lease>,
    /// For requests that name no adapter.
    fallback: Option<AdapterName>,
    dynamic: bool,
    /// What stands for the base model in the place of an adapter.
    base_names: Vec<String>,
}

impl Adapters {
    pub async fn start(
        options: &AdapterOptions,
        shards: Arc<Shards>,
        engine: Engine,
        texts: Arc<TextModels>,
        notes: &Notes,
    ) -> anyhow::Result<Arc<Self>> {
        let budget = Budget {
            bytes: options.adapter_memory_bytes,
            host_bytes: options.adapter_host_memory_bytes,
            adapters: options.max_active_adapters,
            cycle_time: options.adapter_cycle_time,
        };
        let name = |id: &String, source: &Option<String>| AdapterName {
            id: id.clone(),
            source: source.as_ref().unwrap_or(&options.default_adapter_source).to_lowercase(),
        };
        let mut base_names = options.served_model_names.clone();
        base_names.extend(["", "__base_model__"].map(String::from));
        let reserved = [base_names.as_slice(), std::slice::from_ref(&shards.plan.model_id)].concat();
        let mut adapters = Self {
            budget,
            names: Names::recall(notes),
            waiting: Waiting::default(),
            store: Store::connect(&options.store_socket)?,
            loader: Loader::start(budget, shards, engine, texts),
            default_source: options.default_adapter_source.to_lowercase(),
            hub_token: options.startup_hub_token.clone().filter(|token| !token.is_empty()),
            permanent: Vec::new(),
            fallback: options.default_adapter_id.as_ref().map(|id| name(id, &options.startup_adapter_source)),
            dynamic: options.dynamic_adapters,
            base_names,
        };
        let preloaded =
            options.preloaded_adapter_ids.iter().map(|id| name(id, &options.preloaded_adapter_source));
        for name in adapters.fallback.clone().into_iter().chain(preloaded) {
            let lease = adapters.load_permanent(name, notes).await?;
            adapters.permanent.push(lease);
        }
        // After a restart, the launcher's notes say which of them are still named.
        for (name, id) in options.lora_modules.iter().filter(|_| !notes.is_restart()) {
            anyhow::ensure!(!reserved.contains(name), "--lora-modules: {name:?} stands for the base model");
            let version = Version::new(id.clone(), adapters.source_of_path(id).await);
            adapters.give_name(name.clone(), version, false, &Span::default()).await?;
        }
        let adapters = Arc::new(adapters);
        if let Some(path) = &options.adapter_names_file {
            adapters.follow_names_file(path.clone(), reserved, notes.is_restart()).await?;
        }
        tokio::spawn(adapters.clone().hold_on_disk());
        Ok(adapters)
    }

    /// A router that restarts takes the copy that the one before it served, whatever the source holds now.
    async fn load_permanent(&self, name: AdapterName, notes: &Notes) -> Result<Lease> {
        let (key, span) = (format!("permanent {} {}", name.source, name.id), Span::default());
        if let Some(stored) = notes.get(&key)
            && let Ok(lease) = self.pin(name.clone(), Files::single(stored), true, &span).await
        {
            return Ok(lease);
        }
        let version = Version::new(name.id.clone(), Some(name.source.clone()));
        let stored = self.fetch_for_operator(&name.id, version, &span).await?;
        let lease = self.pin(name, Files::single(stored.clone()), true, &span).await?;
        launcher::note(&key, Some(&stored));
        Ok(lease)
    }

    /// What every caller may use. Other adapters may be private.
    pub fn public_ids(&self) -> BTreeSet<String> {
        let permanent = self.permanent.iter().map(|lease| lease.name.id.clone());
        permanent.chain(self.names.table().keys().cloned()).collect()
    }

    /// Those of [`Self::public_ids`] that stand for one of these adapters.
    pub fn public_ids_of<'a>(&self, adapters: impl Iterator<Item = &'a AdapterUse>) -> BTreeSet<String> {
        let digests: HashSet<&str> = adapters.map(|adapter| adapter.digest.as_str()).collect();
        let names = self.names.table();
        let named = names.iter().filter_map(|(name, named)| Some((name, named.served()?)));
        let permanent = self.permanent.iter().map(|lease| (&lease.name.id, lease.digest()));
        named
            .chain(permanent)
            .filter(|(_, digest)| digests.contains(digest))
            .map(|(id, _)| id.clone())
            .collect()
    }

    /// The adapter whose Medusa heads serve a request: its own, or else the one for requests that name none.
    pub fn medusa_for(&self, lease: Option<&Lease>) -> Option<AdapterHandle> {
        let default = self.permanent.first().filter(|_| self.fallback.is_some());
        lease.into_iter().chain(default).find_map(Lease::medusa)
    }

    pub async fn in_memory(&self) -> Vec<AdapterUse> {
        self.loader.describe().await
    }

    /// The adapter that will serve this choice, or `None` for the base model.
    pub fn name(&self, choice: &AdapterChoice) -> Option<AdapterName> {
        if let Some((ids, _)) = &choice.merge {
            return Some(AdapterName { id: ids.join(","), ..self.name_of(&ids[0], choice) });
        }
        let id = choice.id.as_deref().filter(|id| !self.is_base_name(id));
        id.map(|id| self.name_of(id, choice)).or_else(|| self.fallback.clone())
    }

    pub fn is_base_name(&self, id: &str) -> bool {
        self.base_names.iter().any(|name| name == id)
    }

    /// Refuses a tenant what is not its own, before anything shows whether that exists. Then settles the source.
    pub async fn check_choice(&self, choice: &mut AdapterChoice, caller: &Identity) -> Result<()> {
        let merged = choice.merge.iter().flat_map(|(ids, _)| ids);
        let own = choice.id.as_ref().filter(|id| choice.merge.is_none() && !self.is_base_name(id));
        if let Some(id) = merged.chain(own).find(|id| !caller.may_use(id)) {
            let cause = format!("it is not among the adapters of the tenant {}", caller.name);
            return Err(naming(id, ErrorKind::Forbidden.because(cause)));
        }
        let is_public = |id: &&String| {
            self.names.table().contains_key(*id) || self.permanent.iter().any(|it| it.name.id == **id)
        };
        if let Some(id) = own.filter(|id| choice.may_be_path && choice.source.is_none() && !is_public(id)) {
            choice.source = self.source_of_path(id).await;
        }
        Ok(())
    }

    /// `None` unless the id is a path. As in transformers, a folder wins over a Hub repository of its name.
    pub async fn source_of_path(&self, id: &str) -> Option<String> {
        if id.starts_with("s3://") {
            return Some("s3".into());
        }
        let config = Path::new(id).join("adapter_config.json");
        // Nothing outside the working folder is looked at, so no reply shows what exists there.
        let is_path = id.starts_with(['/', '.']) || id.split('/').any(|part| part == "..");
        let is_local = self.default_source == "hub" && (is_path || tokio::fs::metadata(config).await.is_ok());
        is_local.then(|| "local".into())
    }

    fn name_of(&self, id: &str, choice: &AdapterChoice) -> AdapterName {
        let named = self.names.table().get(id).map(|named| self.source_of(&named.version));
        let stated = choice.source.as_ref().map(|source| source.to_lowercase());
        let permanent = || self.permanent.iter().find(|it| it.name.id == id).map(|it| it.name.source.clone());
        let source = named.or(stated).or_else(permanent).unwrap_or_else(|| self.default_source.clone());
        AdapterName { id: id.into(), source }
    }

    fn source_of(&self, version: &Version) -> String {
        match &version.source {
            Some(source) => source.to_lowercase(),
            None if version.id.starts_with(['/', '.']) => "local".into(),
            None if version.id.starts_with("s3://") => "s3".into(),
            None => self.default_source.clone(),
        }
    }

    pub async fn lease(&self, choice: AdapterChoice, span: &Span) -> Result<Option<Lease>> {
        let Some(name) = self.name(&choice) else {
            return match choice.digest {
                Some(_) => Err(ErrorKind::Validation.in_field("adapter_digest", "needs an adapter")),
                None => Ok(None),
            };
        };
        let (began, _waiter) = (Instant::now(), self.waiting.join(&name.id));
        let files = match &choice.merge {
            Some((ids, recipe)) => {
                let parts = ids.iter().map(|id| self.fetch(self.name_of(id, &choice), None, &choice, span));
                Files::merged(try_join_all(parts).await?, recipe.clone())
            }
            None => Files::single(self.fetch(name.clone(), choice.digest.clone(), &choice, span).await?),
        };
        if choice.digest.is_some_and(|digest| digest != files.digest) {
            let cause = format!("its digest is {}, not the `adapter_digest` asked for", files.digest);
            return Err(naming(&name.id, ErrorKind::MissingAdapter.because(cause)));
        }
        let lease = self.pin(name, files, false, span).await?;
        metrics::observe_adapter_wait(began.elapsed());
        Ok(Some(lease))
    }

    /// The store checks the caller's access every time, even if the adapter is resident.
    async fn fetch(
        &self,
        name: AdapterName,
        digest: Option<String>,
        caller: &AdapterChoice,
        span: &Span,
    ) -> Result<StoredAdapter> {
        if let Some(named) = self.names.get(&name.id) {
            return self.fetch_named(&name.id, named, digest, span).await;
        }
        if let Some(lease) = self.permanent.iter().find(|lease| lease.name == name) {
            return Ok(lease.pin.files.parts[0].clone());
        }
        if !self.dynamic {
            let cause = "it was not loaded at the start. Preload it, or start with --dynamic-adapters true";
            return Err(naming(&name.id, ErrorKind::MissingAdapter.because(cause)));
        }
        // A local id may lead to the Hub too, if it is a snapshot in the Hub cache.
        let api_key = caller.api_key.clone().filter(|key| name.source == "pbase" || key.starts_with("hf_"));
        let token = caller.token.clone().or(api_key);
        let location =
            AdapterLocation { source: name.source, id: name.id.clone(), token, digest, by_operator: false };
        self.ask_store(&name.id, location, span).await
    }

    async fn fetch_for_operator(&self, name: &str, version: Version, span: &Span) -> Result<StoredAdapter> {
        let source = self.source_of(&version);
        let by_operator = !version.confined;
        let token = self.hub_token.clone().filter(|_| by_operator && source == "hub");
        let location = AdapterLocation { source, id: version.id, token, digest: version.digest, by_operator };
        self.ask_store(name, location, span).await
    }

    async fn ask_store(&self, name: &str, location: AdapterLocation, span: &Span) -> Result<StoredAdapter> {
        self.store.fetch(location, span).await.map_err(|error| naming(name, error))
    }

    async fn pin(&self, name: AdapterName, files: Files, permanent: bool, parent: &Span) -> Result<Lease> {
        let pin = self.loader.pin(&name.id, files, permanent, parent.child("install adapter")).await;
        let pin = pin.map_err(|error| naming(&name.id, error))?;
        Ok(Lease { name, pin: Arc::new(pin) })
    }

    async fn hold_on_disk(self: Arc<Self>) {
        loop {
            let mut digests: Vec<_> =
                self.in_memory().await.into_iter().flat_map(|adapter| adapter.parts).collect();
            // A name's version may exist nowhere else by now.
            let versions = |named: &Named| [named.version.digest.clone(), named.served().map(Into::into)];
            digests.extend(self.names.table().values().flat_map(versions).flatten());
            // Sent whether or not they changed, since the store may be a new one.
            self.store.hold(digests).await;
            tokio::time::sleep(HOLD_PERIOD).await;
        }
    }
}

/// Shards know an adapter by its digest only, so their errors lack the caller's name for it.
fn naming(name: &str, error: RequestError) -> RequestError {
    let quoted = format!("'{}'", name.escape_debug());
    if error.message.contains(&quoted) {
        return error;
    }
    RequestError { message: format!("Adapter {quoted} cannot be used: {error}"), ..error }
}
