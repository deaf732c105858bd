//! The requests that do not have their adapter yet, whether for a download, a load or room.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// How many wait, by the adapter's id. It never has a zero, so made-up ids leave nothing behind.
#[derive(Default)]
pub struct Waiting(Mutex<BTreeMap<String, usize>>);

/// Counted until it is dropped.
pub struct Waiter<'a> {
    waiting: &'a Waiting,
    id: String,
}

impl Waiting {
    pub fn join(&self, id: &str) -> Waiter<'_> {
        *self.by_id().entry(id.into()).or_default() += 1;
        Waiter { waiting: self, id: id.into() }
    }

    pub fn by_id(&self) -> MutexGuard<'_, BTreeMap<String, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut by_id = self.waiting.by_id();
        if let Some(count) = by_id.remove(&self.id).filter(|&count| count > 1) {
            by_id.insert(std::mem::take(&mut self.id), count - 1);
        }
    }
}
