//! When a shard that computes one step at a time gets the next one early, so that it never waits for the router.

use std::time::Duration;

use super::Scheduler;

/// Beside a longer step the wait hardly counts, and a new request would lose that much more time.
const LONGEST_STEP: Duration = Duration::from_millis(30);

impl Scheduler {
    pub(super) fn has_room_in_flight(&self) -> bool {
        self.in_flight.len() < self.config.steps_in_flight || self.may_run_ahead()
    }

    /// Only if the next step is the same as the one in flight. A row that sat it out would lose a whole turn.
    fn may_run_ahead(&self) -> bool {
        self.config.runs_ahead
            && self.config.speculation.tokens == 0
            && self.in_flight.len() == 1
            && self.in_flight[0].prompt_tokens == Some(0)
            && self.prefill_budget.usual_step.is_some_and(|usual| usual < LONGEST_STEP)
            && self.waiting.is_empty()
            && self.running.values().all(|sequence| sequence.has_sample_in_flight() && sequence.may_sample())
    }
}
