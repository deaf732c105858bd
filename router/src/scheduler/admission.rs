//! Which waiting request joins a step next.

use std::collections::HashMap;

use super::{RequestId, Scheduler, Sequence};

impl Scheduler {
    /// Short prompts may take half of a step ahead of long ones, so that a flood of those cannot
    /// starve them. Not while the next in line waits for memory, which they would keep taking.
    pub(super) fn admit_short_prompts(&mut self) {
        let kept = self.budget.div_ceil(2);
        while !self.short_of_memory
            && let Some(id) = self.next_in_line(self.budget_left().saturating_sub(kept))
            && self.admit(id, self.running.len())
        {}
    }

    pub(super) fn admit_in_turn(&mut self) {
        while self.budget_left() > 0 {
            let Some(id) = self.next_in_line(usize::MAX) else { return self.short_of_memory = false };
            // A spare block for each running request, or the newcomer would soon be preempted.
            self.short_of_memory = !self.admit(id, self.running.len());
            if self.short_of_memory {
                return;
            }
        }
    }

    /// Callers take turns with an input each, so that a query does not wait for anyone's batch.
    pub(super) fn admit_whole_prompts(&mut self) {
        loop {
            let mut round =
                self.waiting.range(self.next_in_round..).chain(self.waiting.range(..self.next_in_round));
            let Some((&id, sequence)) = round.find(|(id, _)| self.can_start(**id)) else { return };
            let next_in_round = sequence.end_of_group();
            if !self.admit(id, 0) {
                return;
            }
            self.next_in_round = next_in_round;
        }
    }

    /// Whether the next step is kept for a suspect, so that nothing else may use the shards during it.
    pub fn has_a_suspect_to_try(&mut self) -> bool {
        self.next_suspect().is_some()
    }

    pub(super) fn next_suspect(&mut self) -> Option<RequestId> {
        self.suspects
            .retain(|id| self.running.get(id).or(self.waiting.get(id)).is_some_and(|it| it.is_suspect()));
        let running = self.suspects.iter().find(|id| self.running.contains_key(id));
        running.or_else(|| self.suspects.iter().find(|id| self.can_start(**id))).copied()
    }

    /// A request that was present at two crashes has the shards to itself for a few tokens,
    /// so that a third crash can only be its own.
    pub(super) fn try_suspect(&mut self, id: RequestId) {
        if !self.in_flight.is_empty() {
            return;
        }
        if self.running.contains_key(&id) {
            self.add_decode_rows(id, id);
            if self.pending_rows.is_empty() {
                self.add_prefill_chunk(id);
            }
        } else {
            while !self.admit(id, 0)
                && let Some(victim) = self.next_to_preempt(0)
            {
                self.preempt(victim);
            }
        }
        self.add_encodings(self.encoding.get(&id).into_iter().copied().collect(), 0);
    }

    /// The oldest request of the adapter that has the fewest running, so that none takes the server.
    /// Within an adapter, a query to pool likewise passes another call's batch.
    pub(super) fn next_in_line(&self, longest: usize) -> Option<RequestId> {
        if self.waiting.is_empty() {
            return None;
        }
        let (mut running_by_adapter, mut running_by_group) = (HashMap::new(), HashMap::new());
        for sequence in self.running.values() {
            *running_by_adapter.entry(sequence.adapter()).or_insert(0) += 1;
            if let Some(group) = sequence.pooled_group() {
                *running_by_group.entry(group).or_insert(0) += 1;
            }
        }
        // Blocks that another request is computing are worth the wait: that is how copies share a prompt.
        let coming = self.running.values().filter_map(Sequence::next_prompt_block);
        let coming = coming.filter(|(_, hash)| !self.pool.has(&(0, *hash)));
        let coming: Vec<_> = coming.chain(self.coming_snapshots()).collect();
        let (mut next, mut fewest) = (None, (usize::MAX, 0));
        for (&id, sequence) in &self.waiting {
            let of_its_group = sequence.pooled_group().and_then(|group| running_by_group.get(&group));
            let of_its_adapter = running_by_adapter.get(&sequence.adapter());
            let running = (of_its_adapter.copied().unwrap_or(0), of_its_group.copied().unwrap_or(0));
            // The costly checks come last, so that few requests of a long queue reach them.
            if running < fewest
                && sequence.num_unscheduled_tokens() <= longest
                && self.can_start(id)
                && !coming.iter().any(|block| sequence.could_reuse(block))
            {
                (next, fewest) = (Some(id), running);
            }
        }
        next
    }

    pub(super) fn can_start(&self, id: RequestId) -> bool {
        let sequence = &self.waiting[&id];
        let has_adapter = sequence.adapter().is_none_or(|handle| self.installed.contains(&handle));
        let is_its_turn =
            self.fair_queue.is_turn_of(sequence) && self.paused_from.is_none_or(|first| id < first);
        has_adapter && is_its_turn && sequence.may_run_last_token() && self.has_room_to_encode(sequence)
    }

    /// Starts a waiting request, if there is room for it and `spare` more blocks.
    pub(super) fn admit(&mut self, id: RequestId, spare: usize) -> bool {
        let fits = match self.config.has_kv_cache() {
            true => self.take_cache(id, spare),
            false => self.waiting[&id].num_unscheduled_tokens() <= self.budget_left(),
        };
        let Some(mut sequence) = fits.then(|| self.waiting.remove(&id)).flatten() else { return false };
        self.totals.cache_lookup_tokens +=
            (sequence.num_scheduled_tokens() + sequence.num_unscheduled_tokens()) as u64;
        self.totals.cache_hit_tokens += sequence.num_scheduled_tokens() as u64;
        sequence.introduce(&mut self.pending_step);
        self.encoding.extend(sequence.is_encoding().then_some(id));
        self.running.insert(id, sequence);
        self.add_prefill_chunk(id);
        true
    }
}
