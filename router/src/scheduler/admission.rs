//! Which waiting request joins a step next.

use std::collections::HashMap;

use super::{RequestId, Scheduler, Sequence};

impl Scheduler {
    /// Short prompts may take half of a step ahead of long ones, so that a flood of those cannot
    /// starve them. Not while the next in line waits for blocks, which they would keep taking.
    pub(super) fn admit_short_prompts(&mut self) {
        let kept = self.budget.div_ceil(2);
        while !self.short_of_blocks
            && let Some(id) = self.next_in_line(self.budget_left().saturating_sub(kept))
            && self.admit(id, self.running.len())
        {}
    }

    pub(super) fn admit_in_turn(&mut self) {
        while self.budget_left() > 0 {
            let Some(id) = self.next_in_line(usize::MAX) else { return self.short_of_blocks = false };
            // A spare block for each running request, or the newcomer would soon be preempted.
            self.short_of_blocks = !self.admit(id, self.running.len());
            if self.short_of_blocks {
                return;
            }
        }
    }

    /// A request that was present at two crashes has the shards to itself for a few tokens,
    /// so that a third crash can only be its own. Returns whether this step is kept for one.
    pub(super) fn try_a_suspect(&mut self) -> bool {
        self.suspects
            .retain(|id| self.running.get(id).or(self.waiting.get(id)).is_some_and(|it| it.is_suspect()));
        let running = self.suspects.iter().find(|id| self.running.contains_key(id));
        let Some(&id) = running.or_else(|| self.suspects.iter().find(|id| self.can_start(**id))) else {
            return false;
        };
        if self.in_flight.is_empty() {
            if self.running.contains_key(&id) {
                self.add_decoding_rows(id, id);
                if self.draft_rows.is_empty() {
                    self.add_chunk(id);
                }
            } else {
                while !self.admit(id, 0) && !self.running.is_empty() {
                    self.preempt_youngest();
                }
            }
        }
        true
    }

    /// The oldest request of the adapter that has the fewest running, so that none takes the server.
    fn next_in_line(&self, longest: usize) -> Option<RequestId> {
        if self.waiting.is_empty() {
            return None;
        }
        let mut running_by_adapter = HashMap::new();
        for sequence in self.running.values() {
            *running_by_adapter.entry(sequence.adapter()).or_insert(0) += 1;
        }
        let fitting = self.waiting.iter().filter(|(_, it)| it.unsent_tokens() <= longest && !it.is_suspect());
        // Blocks that another request is computing are worth the wait: that is how copies share a prompt.
        let coming = self.running.values().filter_map(Sequence::next_prompt_block);
        let coming: Vec<_> = coming.filter(|(_, key)| !self.pool.has(key)).collect();
        let ready = fitting
            .filter(|(id, it)| self.can_start(**id) && !coming.iter().any(|block| it.could_reuse(block)));
        ready.min_by_key(|(_, it)| running_by_adapter.get(&it.adapter())).map(|(&id, _)| id)
    }

    fn can_start(&self, id: RequestId) -> bool {
        let sequence = &self.waiting[&id];
        let has_adapter = sequence.adapter().is_none_or(|handle| self.installed.contains(&handle));
        has_adapter && (self.config.encoder || sequence.may_sample())
    }

    /// Gives a waiting request its first row, if there is room for it and `spare` more blocks.
    fn admit(&mut self, id: RequestId, spare: usize) -> bool {
        let budget = self.budget_left();
        let Some(sequence) = self.waiting.get_mut(&id) else { return false };
        let fits = match self.config.encoder {
            true => sequence.unsent_tokens() <= budget,
            false => sequence.take_blocks(&mut self.pool, spare),
        };
        let Some(mut sequence) = fits.then(|| self.waiting.remove(&id)).flatten() else { return false };
        self.totals.cache_lookup_tokens += (sequence.sent_tokens() + sequence.unsent_tokens()) as u64;
        self.totals.cache_hit_tokens += sequence.sent_tokens() as u64;
        sequence.introduce(&mut self.draft);
        if self.config.encoder {
            self.draft_rows.push(sequence.write_row(&mut self.draft, sequence.unsent_tokens(), false));
        }
        self.running.insert(id, sequence);
        self.add_chunk(id);
        true
    }
}
