//! Lets a suspect use the shards with nothing else running, so that a crash then can only be its own.
//!
//! Every step and every reading of an adapter holds a turn until it ends or its loss has been noticed.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// More than can ever share the shards.
const ALL_TURNS: u32 = 1 << 24;

/// Turns are given in the order of asking, so neither kind starves the other.
pub struct Quarantine(Arc<Semaphore>);

pub type Turn = OwnedSemaphorePermit;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Shared,
    Alone,
}

impl Access {
    fn turns(self) -> u32 {
        if self == Self::Alone { ALL_TURNS } else { 1 }
    }

    pub fn of(turn: &Turn) -> Self {
        if turn.num_permits() > 1 { Self::Alone } else { Self::Shared }
    }
}

impl Quarantine {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(ALL_TURNS as usize)))
    }

    pub fn turn(&self, access: Access) -> impl Future<Output = Turn> + use<> {
        let turn = self.0.clone().acquire_many_owned(access.turns());
        async { turn.await.expect("the semaphore is never closed") }
    }

    pub fn try_turn(&self, access: Access) -> Option<Turn> {
        self.0.clone().try_acquire_many_owned(access.turns()).ok()
    }
}
