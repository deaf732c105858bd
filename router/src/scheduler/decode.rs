//! The rows of requests that lack one token, which come first in every step.

use super::{RequestId, Scheduler};
use crate::types::proto::Proposal;

impl Scheduler {
    /// A request that is short of a block first waits for its token in flight. Were it to preempt
    /// itself and lose that token, it could do so for ever.
    pub(super) fn add_decode_rows(&mut self, mut next_id: RequestId, last_id: RequestId) {
        let running = self.running.len();
        // Each of a pipeline's steps takes its share of the rows, so that all stages have work at once.
        let most_rows = running.div_ceil(self.config.stages);
        let (speculates, most_looked_up) = (self.speculates(), self.config.speculation.tokens);
        let mut spare_tokens = self.budget_left().saturating_sub(most_rows);
        while self.budget_left() > 0
            && self.pending_rows.len() < most_rows
            && let Some((&id, sequence)) = self.running.range_mut(next_id..).next()
            && id <= last_id
        {
            if sequence.num_unscheduled_tokens() == 1 && sequence.may_sample() {
                let drafts = if speculates { sequence.drafts_worth_trying(most_looked_up) } else { 0 };
                let drafts = drafts.min(spare_tokens);
                if drafts > 0 && sequence.has_sample_in_flight() {
                    // Drafts follow on from that token, and gain more than a step ahead would.
                } else if let room @ 1.. = sequence.grow(&mut self.pool, 1 + drafts) {
                    spare_tokens -= room - 1;
                    self.pending_rows.push(sequence.write_decode_row(&mut self.pending_step, room - 1));
                } else if !sequence.has_sample_in_flight() {
                    // Rows are added oldest first, so younger requests have none in this step yet.
                    self.preempt(self.next_to_preempt(id + 1).unwrap_or(id));
                    continue;
                }
            }
            next_id = id + 1;
        }
    }

    /// Has Medusa heads propose drafts after each of the step's rows that samples.
    pub(super) fn add_proposals(&mut self) {
        if !self.speculates() {
            return;
        }
        for (index, row) in self.pending_rows.iter_mut().enumerate().filter(|(_, row)| row.samples) {
            if let Some(sequence) = self.running.get_mut(&row.request)
                // After a restart of the shards, requests do not wait for the default heads to come back.
                && let Some(adapter) = sequence.proposer().filter(|handle| self.installed.contains(handle))
            {
                sequence.await_proposal();
                row.proposes = true;
                self.pending_step.proposals.push(Proposal { row: index as u32, adapter });
            }
        }
    }

    /// A recurrent state cannot take back a wrong draft.
    fn speculates(&self) -> bool {
        self.running.len() <= self.config.speculation.max_batch_size && !self.config.is_recurrent()
    }
}
