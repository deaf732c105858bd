//! Names that the operator gives to adapters, by a route or in a file. Every caller may use them.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::files::Files;
use super::{AdapterName, Adapters};
use crate::launcher::{self, Notes};
use crate::telemetry::{Span, metrics};
use crate::types::error::{ErrorKind, RequestError, Result, invalid};
use crate::types::proto::StoredAdapter;

/// For a version that did not load. It doubles while the files stay the same, since they may crash the shards.
pub(super) const RETRY_PERIOD: Duration = Duration::from_secs(15);
const LONGEST_RETRY_PERIOD: Duration = Duration::from_secs(3600);
const NOTE_PREFIX: &str = "name ";

/// What a name stands for.
#[derive(Clone, PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Version {
    pub id: String,
    /// Guessed from the id if absent.
    pub source: Option<String>,
    /// Without it, the name follows new weights under the same id.
    pub digest: Option<String>,
    /// Whether it was named with no admin key, so that it is read as any caller's adapter is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub confined: bool,
}

impl Version {
    pub fn new(id: String, source: Option<String>) -> Self {
        Self { id, source, digest: None, confined: false }
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Named {
    pub version: Version,
    pub from_file: bool,
    /// The newest copy that has loaded. It serves while the source has nothing that does.
    pub last_good: Option<StoredAdapter>,
    /// Why the source's current version does not serve.
    #[serde(skip)]
    pub fault: Option<String>,
    #[serde(skip)]
    pub(super) rejected: Option<Rejection>,
}

/// Files that the shards refused, and are not asked to read again for a while.
#[derive(Clone)]
pub(super) struct Rejection {
    digest: String,
    error: RequestError,
    at: Instant,
    period: Duration,
}

impl Named {
    pub(super) fn new(version: Version, from_file: bool, last_good: Option<StoredAdapter>) -> Self {
        Self { version, from_file, last_good, fault: None, rejected: None }
    }

    pub fn served(&self) -> Option<&str> {
        self.last_good.as_ref().map(|stored| stored.digest.as_str())
    }
}

/// The launcher has a note of each name, so that they outlive this process.
pub struct Names(Mutex<BTreeMap<String, Named>>);

impl Names {
    pub(super) fn recall(notes: &Notes) -> Self {
        Self(Mutex::new(notes.under(NOTE_PREFIX).collect()))
    }

    pub fn table(&self) -> MutexGuard<'_, BTreeMap<String, Named>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn get(&self, name: &str) -> Option<Named> {
        self.table().get(name).cloned()
    }

    pub(super) fn set(&self, name: &str, named: Named) {
        launcher::note(&format!("{NOTE_PREFIX}{name}"), Some(&named));
        self.table().insert(name.into(), named);
    }

    pub(super) fn remove(&self, name: &str) -> Option<Named> {
        launcher::note(&format!("{NOTE_PREFIX}{name}"), None::<&Named>);
        self.table().remove(name)
    }

    /// What was learned about a version is dropped if the name has moved on meanwhile.
    fn note_outcome(&self, name: &str, version: &Version, outcome: &Result<StoredAdapter>) {
        let mut table = self.table();
        let Some(named) = table.get_mut(name).filter(|named| named.version == *version) else { return };
        match outcome {
            Ok(stored) if named.last_good.as_ref() == Some(stored) => named.fault = None,
            Ok(stored) => {
                let renewed = Named::new(version.clone(), named.from_file, Some(stored.clone()));
                drop(table);
                self.set(name, renewed);
            }
            Err(error) => {
                let is_news = named.fault.replace(error.message.clone()).as_ref() != Some(&error.message);
                if is_news && let Some(digest) = named.served() {
                    tracing::warn!(name, digest, cause = ?error.message, "a name keeps its last good version");
                }
            }
        }
    }
}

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
        let stored = self.fetch_for_operator(&name, version.clone(), span).await?;
        self.warm(&name, &version, &stored, span).await?;
        self.check_name_is_free(&name, replace)?;
        let digest = stored.digest.clone();
        self.names.set(&name, Named::new(version, false, Some(stored)));
        Ok(digest)
    }

    /// Running requests finish, and then the adapter leaves memory.
    pub fn take_name(&self, name: &str) -> Result<()> {
        self.check_name_is_free(name, true)?;
        let named = self.names.remove(name);
        let named = named
            .ok_or_else(|| ErrorKind::MissingAdapter.because(format!("no adapter is named '{name}'")))?;
        named.last_good.into_iter().for_each(|stored| self.loader.discard(stored.digest));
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

    /// The copy that serves a request for this name, which may ask for the version with `digest`.
    pub(super) async fn fetch_named(
        &self,
        name: &str,
        named: Named,
        digest: Option<String>,
        span: &Span,
    ) -> Result<StoredAdapter> {
        let Named { version, last_good, .. } = named;
        // A name that is pinned to a version opens no other to its callers.
        if version.digest.is_none() && digest.is_some() {
            return match last_good.filter(|stored| Some(&stored.digest) == digest.as_ref()) {
                Some(stored) => Ok(stored),
                None => self.fetch_for_operator(name, Version { digest, ..version }, span).await,
            };
        }
        let newest = if last_good.is_some() && self.store.is_silent() {
            Err(ErrorKind::Unavailable.because("the store of adapters does not answer"))
        } else {
            self.newest_that_loads(name, &version, span).await
        };
        self.names.note_outcome(name, &version, &newest);
        newest.or_else(|error| {
            let stored = last_good.ok_or_else(|| operators_fault(error))?;
            metrics::count_adapter_fallback();
            Ok(stored)
        })
    }

    /// What the source has now, once it is known to load.
    pub(super) async fn newest_that_loads(
        &self,
        name: &str,
        version: &Version,
        span: &Span,
    ) -> Result<StoredAdapter> {
        let stored = self.fetch_for_operator(name, version.clone(), span).await?;
        let named = self.names.get(name);
        if named.as_ref().and_then(Named::served) == Some(&stored.digest) {
            return Ok(stored);
        }
        let earlier = named.and_then(|named| named.rejected).filter(|it| it.digest == stored.digest);
        if let Some(rejection) = earlier.as_ref().filter(|it| it.at.elapsed() < it.period) {
            return Err(rejection.error.clone());
        }
        let Err(error) = self.warm(name, version, &stored, span).await else { return Ok(stored) };
        if error.kind == ErrorKind::Unservable
            && let Some(named) = self.names.table().get_mut(name)
        {
            let period = earlier.map_or(RETRY_PERIOD, |it| LONGEST_RETRY_PERIOD.min(2 * it.period));
            let (digest, at) = (stored.digest, Instant::now());
            named.rejected = Some(Rejection { digest, error: error.clone(), at, period });
        }
        Err(error)
    }

    /// Loads a copy without using it.
    async fn warm(&self, name: &str, version: &Version, stored: &StoredAdapter, span: &Span) -> Result<()> {
        let name = AdapterName { id: name.into(), source: self.source_of(version) };
        self.pin(name, Files::single(stored.clone()), false, span).await.map(drop)
    }
}

/// A caller who uses a listed name has done nothing wrong, whatever is wrong with its files.
fn operators_fault(error: RequestError) -> RequestError {
    match error.kind {
        ErrorKind::MissingAdapter | ErrorKind::Unservable => {
            RequestError { kind: ErrorKind::Generation, ..error }
        }
        _ => error,
    }
}
