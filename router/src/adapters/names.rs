//! Names that the operator gives to adapters, by a route or in a file. Every caller may use them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use utoipa::ToSchema;

use super::Adapters;
use crate::error::{ErrorKind, Result, invalid};
use crate::telemetry::Span;

const FILE_CHECK_PERIOD: Duration = Duration::from_secs(1);
/// For versions in the file that did not load.
const RETRY_PERIOD: Duration = Duration::from_secs(15);
const LOADS_AT_ONCE: usize = 8;

/// What a name stands for.
#[derive(Clone, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Version {
    pub id: String,
    /// Guessed from the id if absent.
    pub source: Option<String>,
    /// Without it, the name follows new weights under the same id.
    pub digest: Option<String>,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct Named {
    #[serde(flatten)]
    pub version: Version,
    pub from_file: bool,
    /// The digest that last served it.
    pub served: Option<String>,
}

#[derive(Default)]
pub struct Names(Mutex<BTreeMap<String, Named>>);

impl Names {
    pub fn table(&self) -> MutexGuard<'_, BTreeMap<String, Named>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected an id, or {"id": ..., "source": ..., "digest": ...}"#)]
enum Entry {
    Id(String),
    Version(Version),
}

type Listing = BTreeMap<String, Version>;

impl Adapters {
    /// The name switches only once the version has loaded, so a broken one never takes traffic.
    pub async fn give_name(
        &self,
        name: String,
        version: Version,
        replace: bool,
        span: &Span,
    ) -> Result<String> {
        self.check_name_is_free(&name, replace)?;
        let digest = self.warm(&name, &version, span).await?;
        self.check_name_is_free(&name, replace)?;
        self.names.table().insert(name, Named { version, from_file: false, served: Some(digest.clone()) });
        Ok(digest)
    }

    /// Running requests finish, and then the adapter leaves memory.
    pub fn take_name(&self, name: &str) -> Result<()> {
        self.check_name_is_free(name, true)?;
        let named = self.names.table().remove(name);
        let named = named
            .ok_or_else(|| ErrorKind::MissingAdapter.because(format!("no adapter is named '{name}'")))?;
        named.served.into_iter().for_each(|digest| self.loader.discard(digest));
        Ok(())
    }

    fn check_name_is_free(&self, name: &str, replace: bool) -> Result<()> {
        match self.names.table().get(name) {
            Some(named) if named.from_file => {
                Err(invalid("lora_name", "is set in the --adapter-names file. Change it there"))
            }
            Some(_) if !replace => Err(invalid("lora_name", "is taken. Unload it, or set `load_inplace`")),
            _ => Ok(()),
        }
    }

    /// Reads the file now, and follows it from then on. Its adapters load in the background.
    pub(super) async fn follow_names_file(
        self: &Arc<Self>,
        path: PathBuf,
        model_id: String,
    ) -> anyhow::Result<()> {
        let mut listing = read_listing(&path, &model_id).await?;
        let adapters = self.clone();
        let mut pending = self.adopt(&listing);
        tokio::spawn(async move {
            loop {
                // A change ends the loads for the listing before it, however slow they are.
                let mut change = std::pin::pin!(next_listing(&path, &model_id, listing));
                listing = tokio::select! {
                    changed = &mut change => changed,
                    () = adapters.roll_out(pending) => change.await,
                };
                pending = adapters.adopt(&listing);
            }
        });
        Ok(())
    }

    /// Drops the names that left the file and adds the new ones. Returns what has yet to load.
    fn adopt(&self, listing: &Listing) -> Listing {
        let mut table = self.names.table();
        table.retain(|name, named| !named.from_file || listing.contains_key(name));
        let mut pending = listing.clone();
        pending.retain(|name, version| {
            let unloaded = Named { version: version.clone(), from_file: true, served: None };
            let named = table.entry(name.clone()).or_insert(unloaded);
            named.from_file = true;
            named.version != *version || named.served.is_none()
        });
        pending
    }

    /// Until a version loads, its name goes on serving what it served.
    async fn roll_out(&self, pending: Listing) {
        let turns = Semaphore::new(LOADS_AT_ONCE);
        let load = async |(name, version): (String, Version)| loop {
            let turn = turns.acquire().await;
            match self.warm(&name, &version, &Span::default()).await {
                Ok(digest) => {
                    let named = Named { version, from_file: true, served: Some(digest) };
                    return drop(self.names.table().insert(name, named));
                }
                Err(error) => {
                    tracing::warn!(cause = ?error.message, "an adapter in the names file does not load")
                }
            }
            drop(turn);
            tokio::time::sleep(RETRY_PERIOD).await;
        };
        join_all(pending.into_iter().map(load)).await;
    }
}

async fn next_listing(path: &Path, model_id: &str, current: Listing) -> Listing {
    let mut last_fault = String::new();
    loop {
        tokio::time::sleep(FILE_CHECK_PERIOD).await;
        match read_listing(path, model_id).await.map_err(|error| format!("{error:#}")) {
            Ok(read) if read != current => return read,
            Ok(_) => last_fault.clear(),
            Err(cause) if cause == last_fault => {}
            Err(cause) => {
                tracing::warn!(?cause, "the adapter names stay as they were");
                last_fault = cause;
            }
        }
    }
}

async fn read_listing(path: &Path, model_id: &str) -> anyhow::Result<Listing> {
    let (path, reserved) = (path.to_owned(), ["", "__base_model__", model_id].map(str::to_owned));
    let read = move || {
        let context = || format!("cannot read the --adapter-names file {}", path.display());
        let bytes = std::fs::read(&path).with_context(context)?;
        let entries: BTreeMap<String, Entry> = crate::text::parse_json(&bytes).with_context(context)?;
        if let Some(name) = reserved.iter().find(|name| entries.contains_key(*name)) {
            anyhow::bail!("{}: {name:?} stands for the base model. Choose another name", context());
        }
        let version = |entry| match entry {
            Entry::Id(id) => Version { id, source: None, digest: None },
            Entry::Version(version) => version,
        };
        Ok(entries.into_iter().map(|(name, entry)| (name, version(entry))).collect())
    };
    tokio::task::spawn_blocking(read).await?
}
