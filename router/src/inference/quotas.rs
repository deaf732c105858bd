//! Tenants' limits on concurrent requests and on tokens a minute.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::types::error::{ErrorKind, RequestError, Result};
use crate::types::identity::{CallerName, Identity};
use crate::types::tenant::Tenant;

/// By name, so that what a tenant has used outlasts a change of the tenants' file.
#[derive(Default)]
pub struct Quotas(Mutex<HashMap<CallerName, Arc<Mutex<Usage>>>>);

struct Usage {
    sequences: usize,
    /// A leaky bucket, which drains at the tenant's rate and is full at a minute's worth.
    tokens: f64,
    drained_at: Instant,
}

/// A request's part in its tenant's usage.
pub struct Claim {
    tenant: Arc<Tenant>,
    usage: Arc<Mutex<Usage>>,
    sequences: usize,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Quotas {
    /// `None` for a caller who is no tenant.
    pub fn claim(&self, caller: &Identity, sequences: usize) -> Result<Option<Claim>> {
        let Some(tenant) = caller.tenant.clone() else { return Ok(None) };
        let unused = || Arc::new(Mutex::new(Usage { sequences: 0, tokens: 0.0, drained_at: Instant::now() }));
        let usage = locked(&self.0).entry(caller.name.clone()).or_insert_with(unused).clone();
        locked(&usage).sequences += sequences;
        let claim = Claim { tenant, usage, sequences };
        let most = claim.tenant.max_concurrent_requests.map_or(usize::MAX, usize::from);
        if sequences > most {
            let cause =
                format!("this tenant may run {most} sequences at once. Ask for fewer than {sequences}");
            return Err(ErrorKind::Validation.because(cause));
        }
        if locked(&claim.usage).sequences > most {
            let cause = format!("this tenant is at its limit of {most} concurrent requests. Retry shortly");
            return Err(ErrorKind::Overloaded.because(cause));
        }
        claim.check_room(1, Instant::now())?;
        Ok(Some(claim))
    }
}

impl Claim {
    pub fn spend_on_prompts(&self, tokens: usize) -> Result<()> {
        self.check_room(tokens, Instant::now()).map(|()| self.spend(tokens))
    }

    /// Output is never cut short for this. It may overfill the bucket, and later requests then wait longer.
    pub fn spend(&self, tokens: usize) {
        if let Some(limit) = self.tenant.tokens_per_minute {
            self.drained(limit.get().into(), Instant::now()).tokens += tokens as f64;
        }
    }

    /// More than a minute's worth gets in when the bucket is empty, or it never would.
    fn check_room(&self, tokens: usize, now: Instant) -> Result<()> {
        let Some(limit) = self.tenant.tokens_per_minute.map(|limit| f64::from(limit.get())) else {
            return Ok(());
        };
        let excess = self.drained(limit, now).tokens + limit.min(tokens as f64) - limit;
        if excess <= 0.0 {
            return Ok(());
        }
        let seconds = (60.0 * excess / limit).ceil();
        let cause = format!("this tenant is at its limit of {limit} tokens a minute. Retry in {seconds} s");
        Err(RequestError {
            retry_after: Some(Duration::from_secs_f64(seconds)),
            ..ErrorKind::Overloaded.because(cause)
        })
    }

    fn drained(&self, per_minute: f64, now: Instant) -> MutexGuard<'_, Usage> {
        let mut usage = locked(&self.usage);
        let minutes = (now - std::mem::replace(&mut usage.drained_at, now)).as_secs_f64() / 60.0;
        usage.tokens = (usage.tokens - minutes * per_minute).max(0.0);
        usage
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        locked(&self.usage).sequences -= self.sequences;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_is_paid_off_after_just_the_time_that_the_refusal_names() {
        let tokens_per_minute = 600.try_into().ok();
        let tenant =
            Tenant { adapters: Vec::new(), tokens_per_minute, max_concurrent_requests: None, weight: 1.0 };
        let claim =
            Quotas::default().claim(&Identity::of_tenant("a".into(), tenant.into()), 1).unwrap().unwrap();
        claim.spend_on_prompts(900).unwrap();
        let spent_at = locked(&claim.usage).drained_at;
        let after = |seconds| claim.check_room(100, spent_at + Duration::from_secs(seconds));
        assert_eq!(after(0).unwrap_err().retry_after, Some(Duration::from_secs(40)));
        assert!(after(39).is_err() && after(41).is_ok());
    }
}
