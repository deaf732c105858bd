//! Keeps the tenants and their keys in step with the `--tenants` file.

use std::collections::{HashMap, HashSet};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::launcher::{self, Notes};
use crate::types::identity::Identity;
use crate::types::tenant::Tenant;

const FILE_CHECK_PERIOD: Duration = Duration::from_secs(1);
const NOTE: &str = "tenants";
const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields, expecting = "an object with `keys`")]
struct Entry {
    keys: Vec<String>,
    #[serde(default)]
    adapters: Vec<String>,
    tokens_per_minute: Option<NonZeroU32>,
    max_concurrent_requests: Option<NonZeroUsize>,
    weight: Option<f64>,
    #[serde(default)]
    metrics_only: bool,
}

type Listing = Vec<(String, Entry)>;

/// A map would silently keep only the last of two entries with one name.
#[derive(Deserialize)]
struct File(#[serde(deserialize_with = "all_entries")] Listing);

#[derive(Clone)]
pub struct KeyHolder {
    pub identity: Identity,
    pub metrics_only: bool,
}

/// By the hashes of their keys, as the file has them.
pub struct Tenants(watch::Receiver<HashMap<String, KeyHolder>>);

impl Tenants {
    pub fn follow(path: PathBuf, notes: &Notes) -> Result<Self> {
        // A router that restarts beside a broken file goes on with the last good one.
        let mut listing = read(&path).or_else(|error| notes.get(NOTE).ok_or(error))?;
        launcher::note(NOTE, Some(&listing));
        let (sender, receiver) = watch::channel(holders(&listing));
        std::thread::Builder::new().name("tenants".into()).spawn(move || {
            let mut last_fault = String::new();
            loop {
                std::thread::sleep(FILE_CHECK_PERIOD);
                match read(&path).map_err(|error| format!("{error:#}")) {
                    Ok(read) if read == listing => last_fault.clear(),
                    Ok(read) => {
                        launcher::note(NOTE, Some(&read));
                        (listing, last_fault) = (read, String::new());
                        sender.send_replace(holders(&listing));
                        tracing::info!(tenants = listing.len(), "the tenants have changed");
                    }
                    Err(cause) if cause == last_fault => {}
                    Err(cause) => {
                        tracing::warn!(?cause, "the tenants stay as they were");
                        last_fault = cause;
                    }
                }
            }
        })?;
        Ok(Self(receiver))
    }

    pub fn holder_of(&self, key: &str) -> Option<KeyHolder> {
        let digest = ring::digest::digest(&ring::digest::SHA256, key.trim().as_bytes());
        let hash =
            digest.as_ref().iter().fold("sha256:".to_owned(), |hash, byte| hash + &format!("{byte:02x}"));
        self.0.borrow().get(&hash).cloned()
    }
}

fn holders(listing: &Listing) -> HashMap<String, KeyHolder> {
    let mut holders = HashMap::new();
    for (name, entry) in listing {
        let tenant = Arc::new(Tenant {
            adapters: entry.adapters.clone(),
            tokens_per_minute: entry.tokens_per_minute,
            max_concurrent_requests: entry.max_concurrent_requests,
            weight: entry.weight.unwrap_or(1.0),
        });
        let identity = Identity::of_tenant(name.as_str().into(), tenant);
        let holder = KeyHolder { identity, metrics_only: entry.metrics_only };
        holders.extend(entry.keys.iter().map(|key| (key.to_lowercase(), holder.clone())));
    }
    holders
}

fn read(path: &Path) -> Result<Listing> {
    let read = || {
        let File(listing) = crate::text::parse_json(&std::fs::read(path)?).map_err(without_value)?;
        check(&listing).map(|()| listing)
    };
    read().with_context(|| format!("cannot read the --tenants file {}", path.display()))
}

/// serde quotes a wrong value, which may be a key that was pasted in the place of a list of hashes.
fn without_value(error: serde_json::Error) -> anyhow::Error {
    let message = error.to_string();
    match message.split_once('"').zip(message.rsplit_once('"')) {
        Some(((start, _), (_, end))) => anyhow!("{}{end}", start.trim_end()),
        None => error.into(),
    }
}

fn check(listing: &Listing) -> Result<()> {
    let (mut names, mut keys) = (HashSet::new(), HashMap::new());
    for (name, entry) in listing {
        let is_plain = name.bytes().all(|letter| letter.is_ascii_alphanumeric() || b"._-".contains(&letter));
        ensure!(
            is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()),
            "the name {name:?} must have 1 to {MAX_NAME_BYTES} letters, digits, dots, dashes or underscores"
        );
        let is_reserved =
            name == "anonymous" || name.starts_with("api-key-") || name.starts_with("admin-key-");
        ensure!(!is_reserved && names.insert(name), "the name {name} is taken. Choose another");
        ensure!(
            entry.weight.is_none_or(|it| (0.01..=100.0).contains(&it)),
            "{name}'s weight must be from 0.01 to 100"
        );
        ensure!(
            entry.adapters.iter().all(|it| !it.strip_suffix('*').unwrap_or(it).contains('*')),
            "{name}'s adapters may have a * only at their end"
        );
        for key in entry.keys.iter().map(|key| key.to_lowercase()) {
            let digits = key.strip_prefix("sha256:").unwrap_or_default();
            ensure!(
                digits.len() == 64 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()),
                "{name}'s keys must be hashes, such as `graft key` prints, and not the keys themselves"
            );
            let other = keys.insert(key, name).unwrap_or(name);
            ensure!(other == name, "{other} and {name} have the same key. Give each its own");
        }
    }
    Ok(())
}

fn all_entries<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Listing, D::Error> {
    struct Entries;
    impl<'de> Visitor<'de> for Entries {
        type Value = Listing;

        fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
            formatter.write_str("an object with an entry for each tenant")
        }

        fn visit_map<Map: MapAccess<'de>>(self, mut map: Map) -> Result<Listing, Map::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    deserializer.deserialize_map(Entries)
}
