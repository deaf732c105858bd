//! Decides which adapters are on the shards. Like the scheduler, it has no I/O and no clock.
//!
//! Adapters get room in the order of asking, by evicting idle ones, least recently used first. Once
//! one has waited for the cycle time, enough busy ones stop taking new requests to make its room.
//! One that leaves the device stays in host memory while that has room, to come back without a read.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use serde::Serialize;
use utoipa::ToSchema;

use super::files::Files;
use crate::types::AdapterHandle;
use crate::types::error::{ErrorKind, RequestError};
use crate::types::stats::TierUse;

/// Adapters that are being read or wait for room hold memory outside the budget, so they are few.
pub const MAX_LOADS: usize = 4;

/// One request's claim on an adapter.
pub type Ticket = u64;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub bytes: u64,
    /// For adapters that have left the device.
    pub host_bytes: u64,
    pub adapters: usize,
    pub cycle_time: Duration,
}

impl Budget {
    /// The device's tier, and the host's.
    pub fn tiers(&self, adapters: &[AdapterUse]) -> [TierUse; 2] {
        [("device", self.bytes), ("host", self.host_bytes)].map(|(place, max_bytes)| {
            let sizes =
                || adapters.iter().filter(|adapter| adapter.place == place).map(|adapter| adapter.bytes);
            TierUse { adapters: sizes().count() as u64, bytes: sizes().sum(), max_bytes }
        })
    }
}

#[derive(Debug)]
pub enum Action {
    /// To be answered with [`Residency::prepared`].
    Prepare(AdapterHandle, Files),
    Install(AdapterHandle),
    Offload(AdapterHandle),
    Evict(AdapterHandle),
    Grant(Ticket, AdapterHandle),
    Refuse(Ticket, RequestError),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Queued,
    Preparing,
    Prepared,
    Resident,
    /// Resident, but new requests wait so that it can be evicted.
    Draining,
    Offloaded,
}

/// What `GET /adapters` shows of one adapter.
#[derive(Serialize, ToSchema)]
pub struct AdapterUse {
    /// The id under which it was last asked for.
    pub id: String,
    pub digest: String,
    /// The digests on disk that it is made of: several for a merge.
    pub parts: Vec<String>,
    /// `device`, `host` or `loading`.
    pub place: &'static str,
    pub bytes: u64,
    /// Loaded at the start, and never evicted.
    pub permanent: bool,
    pub running: usize,
    pub waiting: usize,
    /// Since it came into memory.
    pub requests: u64,
    pub idle_seconds: f64,
}

struct Adapter {
    id: String,
    files: Files,
    stage: Stage,
    handle: AdapterHandle,
    bytes: u64,
    permanent: bool,
    /// It counts against the host budget: it is offloaded, or on its way back.
    on_host: bool,
    /// It goes as soon as it is idle.
    discarded: bool,
    claims: u64,
    users: HashSet<Ticket>,
    waiters: Vec<Ticket>,
    /// When it joined the queue or, once resident, was last used.
    since: Instant,
}

impl Adapter {
    fn is_resident(&self) -> bool {
        matches!(self.stage, Stage::Resident | Stage::Draining)
    }

    fn tier(&self) -> Option<&'static str> {
        if self.is_resident() { Some("device") } else { self.on_host.then_some("host") }
    }

    fn describe(&self, now: Instant) -> AdapterUse {
        let is_idle = self.users.is_empty() && self.waiters.is_empty();
        AdapterUse {
            id: self.id.clone(),
            digest: self.files.digest.clone(),
            parts: self.files.parts.iter().map(|part| part.digest.clone()).collect(),
            place: self.tier().unwrap_or("loading"),
            bytes: self.bytes,
            permanent: self.permanent,
            running: self.users.len(),
            waiting: self.waiters.len(),
            requests: self.claims,
            idle_seconds: if is_idle { (now - self.since).as_secs_f64() } else { 0.0 },
        }
    }

    fn grant_waiters(&mut self, actions: &mut Vec<Action>) {
        self.stage = Stage::Resident;
        self.users.extend(&self.waiters);
        actions.extend(self.waiters.drain(..).map(|ticket| Action::Grant(ticket, self.handle)));
    }
}

pub struct Residency {
    budget: Budget,
    /// By digest, so that all names for the same files share one copy.
    adapters: HashMap<String, Adapter>,
    /// Those that are not resident, in the order of asking.
    queue: VecDeque<String>,
    any_draining: bool,
    last_handle: AdapterHandle,
    actions: Vec<Action>,
}

impl Residency {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            adapters: HashMap::new(),
            queue: VecDeque::new(),
            any_draining: false,
            last_handle: 0,
            actions: Vec::new(),
        }
    }

    /// A permanent claim is never released, and must be granted before other claims are made.
    pub fn claim(&mut self, ticket: Ticket, id: String, files: Files, permanent: bool, now: Instant) {
        let adapter = self.adapters.entry(files.digest.clone()).or_insert_with(|| {
            self.queue.push_back(files.digest.clone());
            let (users, waiters) = Default::default();
            Adapter {
                id: String::new(),
                on_host: false,
                discarded: false,
                claims: 0,
                files,
                stage: Stage::Queued,
                handle: 0,
                bytes: 0,
                permanent,
                users,
                waiters,
                since: now,
            }
        });
        (adapter.id, adapter.discarded) = (id, false);
        adapter.claims += 1;
        adapter.waiters.push(ticket);
        match adapter.stage {
            Stage::Resident => adapter.grant_waiters(&mut self.actions),
            Stage::Offloaded => {
                (adapter.stage, adapter.since) = (Stage::Prepared, now);
                self.queue.push_back(adapter.files.digest.clone());
            }
            _ => {}
        }
    }

    /// Ends a claim, whether or not it was granted.
    pub fn release(&mut self, ticket: Ticket, digest: &str, now: Instant) {
        let Some(adapter) = self.adapters.get_mut(digest) else { return };
        if adapter.users.remove(&ticket) {
            adapter.since = now;
        }
        adapter.waiters.retain(|&waiter| waiter != ticket);
        self.forget_if_unwanted(digest);
    }

    /// Frees an adapter's memory once nobody uses it, unless it is asked for again first.
    pub fn discard(&mut self, digest: &str) {
        if let Some(adapter) = self.adapters.get_mut(digest) {
            adapter.discarded = true;
            self.forget_if_unwanted(digest);
        }
    }

    fn forget_if_unwanted(&mut self, digest: &str) {
        let Adapter { stage, discarded, users, waiters, .. } = &self.adapters[digest];
        let unwanted = *stage == Stage::Queued || (*discarded && *stage != Stage::Preparing);
        if unwanted && users.is_empty() && waiters.is_empty() {
            self.forget(digest);
        }
    }

    /// `device` or `host`.
    pub fn tier_of(&self, digest: &str) -> Option<&'static str> {
        self.adapters.get(digest)?.tier()
    }

    /// Most recently used first.
    pub fn describe(&self, now: Instant) -> Vec<AdapterUse> {
        let mut all: Vec<_> = self.adapters.values().map(|adapter| adapter.describe(now)).collect();
        all.sort_by(|a, b| a.idle_seconds.total_cmp(&b.idle_seconds));
        all
    }

    pub fn prepared(&mut self, digest: &str, bytes: Result<u64, RequestError>) {
        match bytes.and_then(|bytes| self.check_it_can_fit(bytes)) {
            Ok(bytes) => {
                if let Some(adapter) = self.adapters.get_mut(digest) {
                    adapter.bytes = bytes;
                    adapter.stage = Stage::Prepared;
                }
            }
            Err(error) => {
                let waiters = self.forget(digest).into_iter().flat_map(|adapter| adapter.waiters);
                self.actions.extend(waiters.map(|ticket| Action::Refuse(ticket, error.clone())));
            }
        }
    }

    /// What to do, in order, after the calls above or once the deadline has passed.
    pub fn settle(&mut self, now: Instant) -> Vec<Action> {
        self.install_what_fits(now);
        self.drain_for_the_overdue(now);
        self.start_loads();
        std::mem::take(&mut self.actions)
    }

    /// When an adapter that waits for room will become overdue.
    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        self.awaiting_room().filter_map(|adapter| self.deadline(adapter)).filter(|&due| due > now).min()
    }

    fn deadline(&self, adapter: &Adapter) -> Option<Instant> {
        adapter.since.checked_add(self.budget.cycle_time)
    }

    /// Loads start in the queue's order, so they are at its front.
    fn awaiting_room(&self) -> impl Iterator<Item = &Adapter> {
        let loading = self.queue.iter().take(MAX_LOADS).map(|digest| &self.adapters[digest]);
        loading.filter(|adapter| adapter.stage == Stage::Prepared)
    }

    fn check_it_can_fit(&self, bytes: u64) -> Result<u64, RequestError> {
        let permanent =
            || self.adapters.values().filter(|adapter| adapter.permanent && adapter.is_resident());
        let room = self.budget.bytes - permanent().map(|adapter| adapter.bytes).sum::<u64>();
        let cause = if bytes > room {
            format!("it needs {bytes} bytes, and adapters may use {room}. Raise --adapter-memory")
        } else if permanent().count() >= self.budget.adapters {
            let places = self.budget.adapters;
            format!(
                "all {places} places are held by adapters loaded at the start. Raise --max-active-adapters"
            )
        } else {
            return Ok(bytes);
        };
        Err(ErrorKind::Unservable.because(cause))
    }

    /// The residents that must go to make room for `count` adapters of `bytes` in all.
    fn victims(&self, count: usize, bytes: u64) -> Vec<&Adapter> {
        let mut residents: Vec<_> = self.adapters.values().filter(|adapter| adapter.is_resident()).collect();
        let mut count = count + residents.len();
        let mut bytes = bytes + residents.iter().map(|adapter| adapter.bytes).sum::<u64>();
        residents.retain(|adapter| !adapter.permanent);
        residents.sort_by_key(|it| (!it.users.is_empty(), it.stage != Stage::Draining, it.since, it.handle));
        let is_needed = |victim: &&Adapter| {
            let over_budget = count > self.budget.adapters || bytes > self.budget.bytes;
            count -= 1;
            bytes -= victim.bytes;
            over_budget
        };
        residents.into_iter().take_while(is_needed).collect()
    }

    fn install_what_fits(&mut self, now: Instant) {
        loop {
            let Some(next) = self.awaiting_room().next() else { return };
            let digest = next.files.digest.clone();
            let victims = self.victims(1, next.bytes);
            if victims.iter().all(|victim| victim.users.is_empty()) {
                for victim in digests(victims) {
                    self.evict(&victim, now);
                }
                self.install(&digest, now);
            } else if next.waiters.is_empty() {
                self.forget(&digest);
            } else {
                return;
            }
        }
    }

    fn install(&mut self, digest: &str, now: Instant) {
        self.queue.retain(|queued| queued != digest);
        if let Some(adapter) = self.adapters.get_mut(digest) {
            (adapter.since, adapter.on_host) = (now, false);
            self.actions.push(Action::Install(adapter.handle));
            adapter.grant_waiters(&mut self.actions);
        }
    }

    /// Requests that it held back while draining go to the end of the queue.
    fn evict(&mut self, digest: &str, now: Instant) {
        let Some(adapter) = self.adapters.get_mut(digest) else { return };
        let (waiters, id, files) =
            (std::mem::take(&mut adapter.waiters), adapter.id.clone(), adapter.files.clone());
        if adapter.bytes <= self.budget.host_bytes {
            (adapter.stage, adapter.on_host) = (Stage::Offloaded, true);
            adapter.claims -= waiters.len() as u64;
            self.actions.push(Action::Offload(adapter.handle));
            self.trim_host();
        } else {
            self.forget(digest);
        }
        for ticket in waiters {
            self.claim(ticket, id.clone(), files.clone(), false, now);
        }
    }

    fn trim_host(&mut self) {
        let on_host = || self.adapters.values().filter(|adapter| adapter.on_host);
        let mut excess =
            on_host().map(|adapter| adapter.bytes).sum::<u64>().saturating_sub(self.budget.host_bytes);
        let mut idle: Vec<_> = on_host().filter(|adapter| adapter.stage == Stage::Offloaded).collect();
        idle.sort_by_key(|adapter| (adapter.since, adapter.handle));
        idle.retain(|adapter| {
            let is_needed = excess > 0;
            excess = excess.saturating_sub(adapter.bytes);
            is_needed
        });
        for digest in digests(idle) {
            self.forget(&digest);
        }
    }

    fn forget(&mut self, digest: &str) -> Option<Adapter> {
        self.queue.retain(|queued| queued != digest);
        let adapter = self.adapters.remove(digest)?;
        if adapter.stage != Stage::Queued {
            self.actions.push(Action::Evict(adapter.handle));
        }
        Some(adapter)
    }

    fn drain_for_the_overdue(&mut self, now: Instant) {
        let is_overdue = |adapter: &&Adapter| self.deadline(adapter).is_some_and(|due| due <= now);
        let overdue: Vec<u64> =
            self.awaiting_room().filter(is_overdue).map(|adapter| adapter.bytes).collect();
        if overdue.is_empty() && !self.any_draining {
            return;
        }
        let victims = digests(self.victims(overdue.len(), overdue.iter().sum()));
        self.any_draining = !victims.is_empty();
        for (digest, adapter) in &mut self.adapters {
            if victims.contains(digest) {
                adapter.stage = Stage::Draining;
            } else if adapter.stage == Stage::Draining {
                adapter.grant_waiters(&mut self.actions);
            }
        }
    }

    fn start_loads(&mut self) {
        for digest in self.queue.iter().take(MAX_LOADS) {
            if let Some(adapter) = self.adapters.get_mut(digest).filter(|found| found.stage == Stage::Queued)
            {
                self.last_handle += 1;
                adapter.handle = self.last_handle;
                adapter.stage = Stage::Preparing;
                self.actions.push(Action::Prepare(adapter.handle, adapter.files.clone()));
            }
        }
    }
}

fn digests(adapters: Vec<&Adapter>) -> Vec<String> {
    adapters.into_iter().map(|adapter| adapter.files.digest.clone()).collect()
}
