//! What a request holds from its admission to its end, and where its time goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::concurrency::Slots;
use super::images::HeldImages;
use super::quotas::Claim;
use crate::adapters::Lease;
use crate::engine::{Engine, EngineOutput, Submission};
use crate::scheduler::{Event, Request, Share};
use crate::telemetry::{Report, Span, Stage, Stopwatch, metrics};
use crate::text::{Grammar, TextModel};
use crate::types::error::{ErrorKind, Result};
use crate::types::proto::Head;
use crate::types::stats::Timings;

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

/// A request that has its slot under the concurrency limit, and its adapter.
pub struct Admission {
    pub deadline: QueueDeadline,
    pub admitted: Instant,
    pub lease: Option<Lease>,
    pub text: Arc<TextModel>,
    /// The one that serves it.
    pub head: Arc<Head>,
    pub report: Report,
    /// Runs until the request is launched.
    pub validating: Option<Stopwatch>,
    pub slots: Slots,
    pub claim: Option<Claim>,
    pub share: Share,
    pub images: HeldImages,
}

impl Admission {
    /// Gives the requests their adapter and their tenant, who pays for each prompt once.
    pub(super) fn adopt(&mut self, requests: &mut [(Request, Option<Grammar>)], copies: usize) -> Result<()> {
        for (request, _) in requests.iter_mut() {
            request.adapter = self.lease.as_ref().and_then(|lease| lease.installed(&request.prompt));
            request.share = self.share.clone();
        }
        let tokens = requests.iter().map(|(request, _)| request.prompt.len()).sum();
        if let Some(claim) = &self.claim {
            claim.spend_on_prompts(tokens / copies)?;
        }
        self.slots.weigh(tokens);
        self.report.note_prompt_tokens(tokens / copies);
        Ok(())
    }
}

pub(super) struct InFlightRequest {
    // Fields drop in order: the requests are cancelled before their adapter can be evicted.
    pub submission: Submission,
    pub admission: Admission,
    pub timings: Timings,
    /// How many of the requests, one after another, have the same prompt.
    copies: usize,
    launched: Instant,
    first_token_at: Option<Instant>,
    landed: Option<Instant>,
    /// Received while the deadline was watched.
    first_event: Option<(usize, Event)>,
}

impl InFlightRequest {
    /// With a deadline, this waits for the first result, so that even a stream is refused by its status.
    pub async fn launch(
        engine: &Engine,
        mut admission: Admission,
        mut requests: Vec<(Request, Option<Grammar>)>,
        copies: usize,
    ) -> Result<Self> {
        admission.adopt(&mut requests, copies)?;
        let deadline = admission.deadline;
        let mut in_flight = Self::new(engine, admission, requests, copies);
        if deadline.allowed.is_some() {
            in_flight.first_event = Some(deadline.wait_for("its first token", in_flight.next()).await?);
        }
        Ok(in_flight)
    }

    /// For requests that the admission has adopted.
    pub fn new(
        engine: &Engine,
        mut admission: Admission,
        requests: Vec<(Request, Option<Grammar>)>,
        copies: usize,
    ) -> Self {
        let timings = Timings { validation: admission.admitted.elapsed(), ..Timings::default() };
        admission.validating = None;
        Self {
            launched: Instant::now(),
            submission: engine.submit(requests, admission.report.span()),
            admission,
            timings,
            copies,
            first_token_at: None,
            landed: None,
            first_event: None,
        }
    }

    /// Further requests, once all before them have ended.
    pub fn submit_again(&mut self, engine: &Engine, requests: Vec<Request>) {
        let requests = requests.into_iter().map(|request| (request, None)).collect();
        self.submission.follow_with(engine.submit(requests, &Span::default()));
    }

    /// Never yields a failure as an event: one sequence's is the whole request's.
    pub async fn next(&mut self) -> Result<(usize, Event)> {
        if let Some(event) = self.first_event.take() {
            return Ok(event);
        }
        match self.submission.next().await {
            Some(EngineOutput { event: Event::Failed(cause), .. }) => {
                Err(ErrorKind::Generation.because(format!("the model failed on this request: {cause}")))
            }
            Some(EngineOutput { event: Event::GrammarFailed(cause), .. }) => Err(ErrorKind::Unservable
                .because(format!(
                    "the output cannot go on within its schema, pattern or tools: {cause}. Simplify them"
                ))),
            Some(EngineOutput { event: Event::Aborted, .. }) => {
                Err(ErrorKind::Aborted
                    .because("the server was paused, which ended this request. Send it again"))
            }
            Some(EngineOutput { index, event }) => {
                if let (Event::Token { .. }, Some(claim)) = (&event, &self.admission.claim) {
                    claim.spend(1);
                }
                self.note_times(&event);
                Ok((index, event))
            }
            None => {
                Err(ErrorKind::Incomplete
                    .because("a model shard was lost. Retry once the server is ready again"))
            }
        }
    }

    fn note_times(&mut self, event: &Event) {
        let (arrived, now) = (self.admission.deadline.arrived, Instant::now());
        let started = self.submission.started_at().unwrap_or(now);
        self.timings.queue = (started - arrived).saturating_sub(self.timings.validation);
        self.timings.inference = now - started;
        if self.timings.first_result.is_zero() && !matches!(event, Event::PromptLogprobs(_)) {
            self.timings.first_result = now - arrived;
        }
        if self.first_token_at.is_none() && matches!(event, Event::Token { .. }) {
            self.first_token_at = Some(now);
            self.admission.report.note_first_token();
        }
    }

    pub fn cached_tokens(&self) -> usize {
        self.submission.cached_tokens(self.copies)
    }

    pub fn succeed(&mut self) {
        self.landed = Some(Instant::now());
        self.admission.report.note_result();
        metrics::observe_timings(&self.timings);
    }
}

impl Drop for InFlightRequest {
    fn drop(&mut self) {
        let (report, start) = (&self.admission.report, self.submission.started_at());
        let end = self.landed.unwrap_or_else(Instant::now);
        report.note_stage(Stage::Queue, self.launched, start.unwrap_or(end));
        if let Some(start) = start {
            report.note_cached_tokens(self.cached_tokens());
            report.note_stage(Stage::Prefill, start, self.first_token_at.unwrap_or(end));
        }
        if let Some(first_token_at) = self.first_token_at {
            report.note_stage(Stage::Decode, first_token_at, end);
        }
    }
}
