//! Stopping the model for a while, as trainers do around a change of adapter.

use serde::Deserialize;
use tokio::sync::oneshot;

use super::core::EngineCore;
use crate::scheduler::Event;

/// What becomes of the requests that are open. Those that come later wait.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum PauseMode {
    #[default]
    Abort,
    Wait,
    Keep,
}

impl EngineCore {
    pub(super) fn pause(&mut self, mode: PauseMode, done: oneshot::Sender<()>) {
        if mode == PauseMode::Abort {
            for id in self.listeners.keys().copied().collect::<Vec<_>>() {
                self.end(id, Event::Aborted);
            }
        }
        let first_held =
            self.listeners.keys().max().filter(|_| mode == PauseMode::Wait).map_or(0, |id| id + 1);
        // A second pause lets nothing run that the first one holds.
        let earlier = self.scheduler.paused_from;
        self.scheduler.paused_from = Some(earlier.map_or(first_held, |earlier| earlier.min(first_held)));
        self.pausing.retain(|waiting| !waiting.is_closed());
        self.pausing.push(done);
    }

    /// Answers those who wait, once nothing runs any more or the pause is over.
    pub(super) fn confirm_pause(&mut self) {
        let is_settled =
            |first_held| self.in_flight.is_empty() && self.listeners.keys().all(|&id| id >= first_held);
        if !self.pausing.is_empty() && self.scheduler.paused_from.is_none_or(is_settled) {
            self.pausing.drain(..).for_each(|done| _ = done.send(()));
        }
    }
}
