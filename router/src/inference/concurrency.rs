//! Which requests get in. Each sequence holds a slot from its arrival to its end.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::types::error::{ErrorKind, Result};
use crate::types::identity::CallerName;

/// An adapter's id, or `None` for the base model.
type Holder = Option<String>;

pub struct ConcurrencyLimiter {
    most: usize,
    most_per_adapter: usize,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    total: usize,
    /// Never has a zero, so names that callers make up leave nothing behind.
    by_holder: HashMap<Holder, usize>,
    /// Of their prompts, since one slot may stand for 2,048 inputs.
    tokens_by_caller: HashMap<CallerName, usize>,
}

/// Gives its slots back when it is dropped.
pub struct Slots {
    limiter: Arc<ConcurrencyLimiter>,
    holder: Holder,
    count: usize,
    caller: CallerName,
    tokens: usize,
}

impl ConcurrencyLimiter {
    pub fn new(most: usize, most_per_adapter: Option<NonZeroUsize>) -> Arc<Self> {
        let most_per_adapter = most_per_adapter.map_or(usize::MAX, usize::from);
        Arc::new(Self { most, most_per_adapter, taken: Mutex::default() })
    }

    pub fn most_for_one_request(&self) -> usize {
        self.most.min(self.most_per_adapter)
    }

    pub fn take(self: &Arc<Self>, caller: CallerName, holder: Holder, count: usize) -> Result<Slots> {
        let mut taken = self.taken();
        let refusal = |who, limit, flag| {
            let cause = format!("{who} is at its limit of {limit} requests ({flag}). Retry shortly");
            Err(ErrorKind::Overloaded.because(cause))
        };
        if taken.by_holder.get(&holder).unwrap_or(&0) + count > self.most_per_adapter {
            let who = if holder.is_some() { "this adapter" } else { "the base model" };
            return refusal(who, self.most_per_adapter, "--max-requests-per-adapter");
        }
        // Otherwise one caller, or one adapter's, who refill each slot as it frees, would lock all others out.
        let is_crowded_out = || {
            let tokens: usize = taken.tokens_by_caller.values().sum();
            taken.by_holder.iter().any(|(other, held)| *other != holder && 2 * held > self.most)
                || taken.tokens_by_caller.iter().any(|(other, held)| *other != caller && 2 * held > tokens)
        };
        let total = taken.total + count;
        if total > self.most && !(total <= self.most + self.most / 4 && is_crowded_out()) {
            return refusal("the server", self.most, "--max-concurrent-requests");
        }
        taken.total = total;
        *taken.by_holder.entry(holder.clone()).or_default() += count;
        Ok(Slots { limiter: self.clone(), holder, count, caller, tokens: 0 })
    }

    fn taken(&self) -> MutexGuard<'_, Taken> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Slots {
    /// Counts tokens toward the caller's work, once they are known.
    pub fn weigh(&mut self, tokens: usize) {
        self.tokens += tokens;
        *self.limiter.taken().tokens_by_caller.entry(self.caller.clone()).or_default() += tokens;
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        let mut taken = self.limiter.taken();
        taken.total -= self.count;
        taken.tokens_by_caller.entry(self.caller.clone()).and_modify(|held| *held -= self.tokens);
        if let Some(held) = taken.by_holder.remove(&self.holder).filter(|&held| held > self.count) {
            taken.by_holder.insert(self.holder.take(), held - self.count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take(limiter: &Arc<ConcurrencyLimiter>, adapter: &str, count: usize) -> Option<Slots> {
        limiter.take("a".into(), Some(adapter.into()), count).ok()
    }

    #[test]
    fn others_get_a_further_quarter_only_while_one_holds_over_half() {
        let limiter = ConcurrencyLimiter::new(10, None);
        let halves = [take(&limiter, "a", 5).unwrap(), take(&limiter, "b", 5).unwrap()];
        assert!(take(&limiter, "c", 1).is_none());
        drop(halves);

        let _most = [take(&limiter, "a", 6).unwrap(), take(&limiter, "b", 4).unwrap()];
        assert!(take(&limiter, "a", 1).is_none());
        let _further = [take(&limiter, "b", 1).unwrap(), limiter.take("a".into(), None, 1).unwrap()];
        assert!(take(&limiter, "c", 1).is_none());
    }

    #[test]
    fn a_caller_with_most_of_the_tokens_cannot_lock_out_one_with_more_requests() {
        let limiter = ConcurrencyLimiter::new(8, None);
        let take = |caller: &str, count| limiter.take(caller.into(), None, count).ok();
        let (mut batches, mut queries) = (take("bulk", 2).unwrap(), take("search", 6).unwrap());
        batches.weigh(40_000);
        queries.weigh(60);
        assert!(take("bulk", 1).is_none());
        assert!(take("search", 2).is_some() && take("search", 3).is_none());
        drop((batches, queries));
        assert_eq!(limiter.taken().tokens_by_caller.values().sum::<usize>(), 0);
    }

    #[test]
    fn names_leave_nothing_behind_whether_admitted_or_refused() {
        let limiter = ConcurrencyLimiter::new(10, NonZeroUsize::new(2));
        let held: Vec<_> = (0..300).filter_map(|name| take(&limiter, &(name / 3).to_string(), 1)).collect();
        assert_eq!((held.len(), limiter.taken().by_holder.len()), (10, 5));
        drop(held);
        let taken = limiter.taken();
        assert_eq!((taken.total, taken.by_holder.len()), (0, 0));
    }
}
