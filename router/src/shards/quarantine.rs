//! Lets an adapter be read with nothing else running, so that a crash then can only be its own.

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard, watch};

#[derive(Default)]
pub struct Quarantine {
    readings: RwLock<()>,
    holds: watch::Sender<usize>,
}

/// Either kind lasts until it is dropped.
pub struct Turn<'a> {
    _shared: Option<RwLockReadGuard<'a, ()>>,
    _alone: Option<RwLockWriteGuard<'a, ()>>,
}

/// No step is sent while one exists.
pub struct Hold<'a>(&'a Quarantine);

impl Quarantine {
    pub async fn turn(&self, alone: bool) -> Turn<'_> {
        if alone {
            Turn { _shared: None, _alone: Some(self.readings.write().await) }
        } else {
            Turn { _shared: Some(self.readings.read().await), _alone: None }
        }
    }

    pub fn hold_steps(&self) -> Hold<'_> {
        self.holds.send_modify(|count| *count += 1);
        Hold(self)
    }

    pub fn holds(&self) -> watch::Receiver<usize> {
        self.holds.subscribe()
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.holds.send_modify(|count| *count -= 1);
    }
}
