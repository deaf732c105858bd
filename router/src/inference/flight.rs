//! What a request holds from its admission to its end, and where its time goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;

use crate::adapters::Lease;
use crate::error::{ErrorKind, Result};
use crate::scheduler::{Event, Request};
use crate::shards::{Engine, Submission, Update};
use crate::telemetry::metrics;
use crate::text::{Grammar, TextModel};

#[derive(Clone, Copy, Default)]
pub struct Timings {
    pub validation: Duration,
    /// Waiting for the adapter, and then for a step.
    pub queue: Duration,
    pub inference: Duration,
    /// From the request's arrival.
    pub first_result: Duration,
}

impl Timings {
    pub fn total(&self) -> Duration {
        self.validation + self.queue + self.inference
    }
}

/// A request that has its place under the concurrency limit, and its adapter.
pub struct Admission {
    pub arrived: Instant,
    pub admitted: Instant,
    pub lease: Option<Lease>,
    pub text: Arc<TextModel>,
    pub _places: OwnedSemaphorePermit,
}

pub(super) struct Flight {
    // Fields drop in order: the requests are cancelled before their adapter can be evicted.
    pub submission: Submission,
    pub admission: Admission,
    pub timings: Timings,
    started: Option<Instant>,
    has_outcome: bool,
}

impl Flight {
    pub fn launch(
        engine: &Engine,
        admission: Admission,
        mut requests: Vec<(Request, Option<Grammar>)>,
    ) -> Self {
        for (request, _) in &mut requests {
            request.adapter = admission.lease.as_ref().and_then(|lease| lease.installed(&request.prompt));
        }
        let timings = Timings { validation: admission.admitted.elapsed(), ..Timings::default() };
        Self { submission: engine.submit(requests), admission, timings, started: None, has_outcome: false }
    }

    /// Never yields [`Event::Failed`]: one sequence's failure is the whole request's.
    pub async fn next(&mut self) -> Result<(usize, Event)> {
        let error = match self.submission.next().await {
            Some(Update { event: Event::Failed(cause), .. }) => {
                ErrorKind::Generation.because(format!("the model failed on this request: {cause}"))
            }
            Some(Update { index, started, event }) => {
                let arrived = self.admission.arrived;
                let started = *self.started.get_or_insert(started);
                self.timings.queue = (started - arrived).saturating_sub(self.timings.validation);
                self.timings.inference = started.elapsed();
                if self.timings.first_result.is_zero() && !matches!(event, Event::PromptScores(_)) {
                    self.timings.first_result = arrived.elapsed();
                }
                return Ok((index, event));
            }
            None => {
                ErrorKind::Incomplete.because("a model shard was lost. Retry once the server is ready again")
            }
        };
        self.has_outcome = true;
        Err(error)
    }

    pub fn succeed(&mut self) {
        self.has_outcome = true;
        metrics::observe_success(&self.timings);
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if !self.has_outcome {
            metrics::count_dropped_request();
        }
    }
}
