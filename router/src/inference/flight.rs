//! What a request holds from its admission to its end, and where its time goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::places::Held;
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

/// When a request that has no first token yet is turned away.
#[derive(Clone, Copy)]
pub struct QueueDeadline {
    pub arrived: Instant,
    pub allowed: Option<Duration>,
}

impl QueueDeadline {
    pub async fn wait_for<T>(self, what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(allowed) = self.allowed else { return work.await };
        tokio::time::timeout_at((self.arrived + allowed).into(), work).await.map_err(|_| {
            ErrorKind::Overloaded.because(format!(
                "the request was still waiting for {what} after {allowed:?} (--max-queue-time-s). Retry shortly"
            ))
        })?
    }
}

/// A request that has its place under the concurrency limit, and its adapter.
pub struct Admission {
    pub deadline: QueueDeadline,
    pub admitted: Instant,
    pub lease: Option<Lease>,
    pub text: Arc<TextModel>,
    pub _places: Held,
}

pub(super) struct Flight {
    // Fields drop in order: the requests are cancelled before their adapter can be evicted.
    pub submission: Submission,
    pub admission: Admission,
    pub timings: Timings,
    started: Option<Instant>,
    /// Received while the deadline was watched.
    first_event: Option<(usize, Event)>,
    has_outcome: bool,
}

impl Flight {
    /// With a deadline, this waits for the first result, so that even a stream is refused by its status.
    pub async fn launch(
        engine: &Engine,
        admission: Admission,
        mut requests: Vec<(Request, Option<Grammar>)>,
    ) -> Result<Self> {
        for (request, _) in &mut requests {
            request.adapter = admission.lease.as_ref().and_then(|lease| lease.installed(&request.prompt));
        }
        let timings = Timings { validation: admission.admitted.elapsed(), ..Timings::default() };
        let (deadline, submission) = (admission.deadline, engine.submit(requests));
        let mut flight =
            Self { submission, admission, timings, started: None, first_event: None, has_outcome: false };
        if deadline.allowed.is_some() {
            let first = deadline.wait_for("its first token", flight.next()).await;
            flight.has_outcome = first.is_err();
            flight.first_event = Some(first?);
        }
        Ok(flight)
    }

    /// Never yields [`Event::Failed`]: one sequence's failure is the whole request's.
    pub async fn next(&mut self) -> Result<(usize, Event)> {
        if let Some(event) = self.first_event.take() {
            return Ok(event);
        }
        let error = match self.submission.next().await {
            Some(Update { event: Event::Failed(cause), .. }) => {
                ErrorKind::Generation.because(format!("the model failed on this request: {cause}"))
            }
            Some(Update { index, started, event }) => {
                let arrived = self.admission.deadline.arrived;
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
