//! Keeps the names in step with the `--adapter-names` file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::Adapters;
use super::names::{Named, RETRY_PERIOD, Version};
use crate::telemetry::Span;

const FILE_CHECK_PERIOD: Duration = Duration::from_secs(1);
const LOADS_AT_ONCE: usize = 8;

#[derive(Deserialize)]
#[serde(untagged, expecting = r#"expected an id, or {"id": ..., "source": ..., "digest": ...}"#)]
enum Entry {
    Id(String),
    Version(Version),
}

type Listing = BTreeMap<String, Version>;

impl Adapters {
    /// Reads the file now, and follows it from then on. Its adapters load in the background.
    pub(super) async fn follow_names_file(
        self: &Arc<Self>,
        path: PathBuf,
        reserved: Vec<String>,
        is_restart: bool,
    ) -> anyhow::Result<()> {
        let mut listing = match read_listing(&path, &reserved).await {
            // The next look at the file reports the fault.
            Err(_) if is_restart => self.listed_names(),
            read => read?,
        };
        let adapters = self.clone();
        let mut pending = self.adopt(&listing);
        tokio::spawn(async move {
            loop {
                // A change ends the loads for the listing before it, however slow they are.
                let mut change = std::pin::pin!(next_listing(&path, &reserved, listing));
                listing = tokio::select! {
                    changed = &mut change => changed,
                    () = adapters.roll_out(pending) => change.await,
                };
                pending = adapters.adopt(&listing);
            }
        });
        Ok(())
    }

    fn listed_names(&self) -> Listing {
        let names = self.names.table();
        let listed = names.iter().filter(|(_, named)| named.from_file);
        listed.map(|(name, named)| (name.clone(), named.version.clone())).collect()
    }

    /// Drops the names that left the file and adds the new ones. Returns what has yet to load.
    fn adopt(&self, listing: &Listing) -> Listing {
        for name in self.listed_names().keys().filter(|name| !listing.contains_key(*name)) {
            self.names.remove(name);
        }
        let mut pending = listing.clone();
        pending.retain(|name, version| {
            let known = self.names.get(name);
            let is_loaded = known.as_ref().is_some_and(|it| it.version == *version && it.last_good.is_some());
            match known {
                Some(named) if named.from_file => {}
                Some(named) => self.names.set(name, Named { from_file: true, ..named }),
                None => self.names.set(name, Named::new(version.clone(), true, None)),
            }
            !is_loaded
        });
        pending
    }

    /// Until a version loads, its name goes on serving what it served.
    async fn roll_out(&self, pending: Listing) {
        let turns = Semaphore::new(LOADS_AT_ONCE);
        let load = async |(name, version): (String, Version)| loop {
            let turn = turns.acquire().await;
            match self.newest_that_loads(&name, &version, &Span::default()).await {
                Ok(stored) => return self.names.set(&name, Named::new(version, true, Some(stored))),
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

async fn next_listing(path: &Path, reserved: &[String], current: Listing) -> Listing {
    let mut last_fault = String::new();
    loop {
        tokio::time::sleep(FILE_CHECK_PERIOD).await;
        match read_listing(path, reserved).await.map_err(|error| format!("{error:#}")) {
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

async fn read_listing(path: &Path, reserved: &[String]) -> anyhow::Result<Listing> {
    let (path, reserved) = (path.to_owned(), reserved.to_vec());
    let read = move || {
        let context = || format!("cannot read the --adapter-names file {}", path.display());
        let bytes = std::fs::read(&path).with_context(context)?;
        let entries: BTreeMap<String, Entry> = crate::text::parse_json(&bytes).with_context(context)?;
        if let Some(name) = reserved.iter().find(|name| entries.contains_key(*name)) {
            anyhow::bail!("{}: {name:?} stands for the base model. Choose another name", context());
        }
        let version = |entry| match entry {
            Entry::Id(id) => Version::new(id, None),
            Entry::Version(version) => version,
        };
        Ok(entries.into_iter().map(|(name, entry)| (name, version(entry))).collect())
    };
    tokio::task::spawn_blocking(read).await?
}
