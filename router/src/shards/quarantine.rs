//! Lets a suspect use the shards with nothing else running, so that a crash then can only be its own.
//!
//! Every step and every reading of an adapter holds a permit until it ends or its loss has been noticed.
//! A slow reading gives its permit up early.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// More than can ever share the shards.
const ALL_PERMITS: u32 = 1 << 24;

/// Permits are given in the order of asking, so neither kind starves the other.
pub struct Quarantine(Arc<Semaphore>);

pub type Permit = OwnedSemaphorePermit;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Shared,
    Alone,
}

impl Access {
    fn permits(self) -> u32 {
        if self == Self::Alone { ALL_PERMITS } else { 1 }
    }

    pub fn of(permit: &Permit) -> Self {
        if permit.num_permits() > 1 { Self::Alone } else { Self::Shared }
    }
}

impl Quarantine {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(ALL_PERMITS as usize)))
    }

    pub fn acquire(&self, access: Access) -> impl Future<Output = Permit> + use<> {
        let permit = self.0.clone().acquire_many_owned(access.permits());
        async { permit.await.expect("the semaphore is never closed") }
    }

    pub fn try_acquire(&self, access: Access) -> Option<Permit> {
        self.0.clone().try_acquire_many_owned(access.permits()).ok()
    }
}
