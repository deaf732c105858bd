//! Shares the steps' tokens among tenants by weight, as weighted fair queuing shares a link.

use std::collections::HashMap;

use super::{RequestId, Scheduler, Sequence};
use crate::types::identity::CallerName;

/// In tokens for each unit of weight: the most that a tenant saves up while others work.
const MOST_LAG: f64 = 2048.0;
/// A tenant that is this far ahead sits out a step for the prompt of the one that is furthest behind.
const LEAD_TO_YIELD: f64 = 256.0;

/// Whose a request is. Callers who are no tenant have one share together.
#[derive(Clone, Debug)]
pub struct Share {
    pub tenant: CallerName,
    pub weight: f64,
}

impl Default for Share {
    fn default() -> Self {
        Self { tenant: CallerName::default(), weight: 1.0 }
    }
}

#[derive(Default)]
pub struct FairQueue {
    /// Tokens over weight, beyond those of a tenant that has saved up all it can.
    served: HashMap<CallerName, f64>,
    /// While it is set, only this tenant's requests join the step.
    turn: Option<CallerName>,
    last_step_was_exclusive: bool,
}

impl FairQueue {
    pub fn is_turn_of(&self, sequence: &Sequence) -> bool {
        self.turn.as_ref().is_none_or(|tenant| *tenant == sequence.share().tenant)
    }

    fn served(&self, tenant: &CallerName) -> f64 {
        self.served.get(tenant).copied().unwrap_or(0.0)
    }
}

impl Scheduler {
    /// Calls `fill` for each tenant that has a prompt to read, the least served first. It is told whether
    /// an earlier one waits for memory, which later ones must then leave alone.
    pub(super) fn take_turns(&mut self, mut fill: impl FnMut(&mut Self, bool)) {
        if !self.config.has_tenants {
            return fill(self, false);
        }
        for (index, tenant) in self.tenants_in_line().into_iter().enumerate() {
            self.fair_queue.turn = Some(tenant);
            fill(self, index > 0 && self.short_of_memory);
        }
        self.fair_queue.turn = None;
    }

    /// Gives the step to the least served tenant, if all others that decode are far ahead. Never twice
    /// running, so that their streams go on. Returns whether it did.
    pub(super) fn add_exclusive_rows(&mut self) -> bool {
        if !self.config.has_tenants || std::mem::take(&mut self.fair_queue.last_step_was_exclusive) {
            return false;
        }
        let Some(tenant) = self.tenants_in_line().into_iter().next() else { return false };
        self.fair_queue.turn = Some(tenant.clone());
        self.budget = self.budget.min(self.prefill_budget.prompt_tokens.saturating_add(self.running.len()));
        let has_made_room = self.make_room();
        let far_ahead = self.fair_queue.served(&tenant) + LEAD_TO_YIELD;
        let others = self.running.values().filter(|it| it.is_decoding() && it.share().tenant != tenant);
        let least = others.map(|it| self.fair_queue.served(&it.share().tenant)).reduce(f64::min);
        if has_made_room || least.is_some_and(|least| least > far_ahead) {
            self.add_prompts(false);
        }
        let is_exclusive = !self.pending_rows.is_empty();
        (self.fair_queue.turn, self.fair_queue.last_step_was_exclusive) = (None, is_exclusive);
        is_exclusive
    }

    pub(super) fn charge_tenants(&mut self) {
        if !self.config.has_tenants {
            return;
        }
        let served = &mut self.fair_queue.served;
        for (id, &tokens) in self.pending_step.requests.iter().zip(&self.pending_step.lengths) {
            let share = self.running[id].share();
            *served.entry(share.tenant.clone()).or_default() += f64::from(tokens) / share.weight;
        }
        let excess = served.values().fold(0.0, |excess: f64, tokens| excess.max(tokens - MOST_LAG));
        served.retain(|_, tokens| {
            *tokens -= excess;
            *tokens > 0.0
        });
    }

    /// For work other than rows, which takes as long as these prompt tokens would.
    pub(super) fn charge_tenant(&mut self, id: RequestId, tokens: f64) {
        if self.config.has_tenants {
            let share = self.running[&id].share();
            *self.fair_queue.served.entry(share.tenant.clone()).or_default() += tokens / share.weight;
        }
    }

    /// Puts running requests of the least served tenant first, and otherwise keeps their order.
    pub(super) fn order_by_tenant(&self, ids: &mut [RequestId]) {
        let served = |id: &RequestId| self.fair_queue.served(&self.running[id].share().tenant);
        ids.sort_by(|a, b| served(a).total_cmp(&served(b)));
    }

    /// Work that an idle server did cost nobody else anything.
    pub(super) fn forgive_if_idle(&mut self) {
        if self.running.is_empty() && self.waiting.is_empty() {
            self.fair_queue.served.clear();
        }
    }

    /// The youngest request from `oldest` on, of the tenant that runs the most for its weight.
    pub(super) fn next_to_preempt(&self, oldest: RequestId) -> Option<RequestId> {
        let counts = self.running_by_tenant();
        let load = |it: &Sequence| counts[&it.share().tenant] / it.share().weight;
        // Of equals, this takes the last.
        self.running.range(oldest..).max_by(|a, b| load(a.1).total_cmp(&load(b.1))).map(|(&id, _)| id)
    }

    fn tenants_in_line(&self) -> Vec<CallerName> {
        let prefilling = self.running.values().filter(|it| it.is_prefilling());
        let waiting = self.waiting.iter().filter(|(id, _)| self.can_start(**id)).map(|(_, it)| it);
        let mut tenants: Vec<_> = prefilling.chain(waiting).map(|it| &it.share().tenant).collect();
        tenants.sort_unstable();
        tenants.dedup();
        tenants.sort_by(|a, b| self.fair_queue.served(a).total_cmp(&self.fair_queue.served(b)));
        tenants.into_iter().cloned().collect()
    }

    fn running_by_tenant(&self) -> HashMap<CallerName, f64> {
        let mut counts = HashMap::new();
        for sequence in self.running.values() {
            *counts.entry(sequence.share().tenant.clone()).or_default() += 1.0;
        }
        counts
    }

    /// If memory is short, admits this turn's next request in the place of others. Their tenant keeps at
    /// least as many for its weight, so it cannot take the place back.
    fn make_room(&mut self) -> bool {
        let Some(id) = self.short_of_memory.then(|| self.next_in_line(usize::MAX)).flatten() else {
            return false;
        };
        let own = self.waiting[&id].share().clone();
        let mut has_preempted = false;
        loop {
            let victim = self.next_to_preempt(0).filter(|victim| {
                let (counts, other) = (self.running_by_tenant(), self.running[victim].share());
                let own_load = (counts.get(&own.tenant).unwrap_or(&0.0) + 1.0) / own.weight;
                (counts[&other.tenant] - 1.0) / other.weight >= own_load
            });
            if (has_preempted || victim.is_some()) && self.admit(id, self.running.len()) {
                return true;
            }
            let Some(victim) = victim else { return false };
            self.preempt(victim);
            has_preempted = true;
        }
    }
}
