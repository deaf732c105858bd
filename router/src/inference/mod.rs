//! A request's path between its API and the scheduler: admission, adapter, tokens, then results.

mod beam_search;
mod concurrency;
mod generation;
mod heads;
mod in_flight;
mod job;
mod output;
mod pooling;
mod quotas;
mod repetition;
mod scores;
mod workers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::concurrency::ConcurrencyLimiter;
pub use self::generation::Generation;
use self::in_flight::{Admission, InFlightRequest, QueueDeadline};
pub use self::job::{FieldNames, Input, Job, OutputRules, Prompt, Truncation, check_ids};
pub use self::output::{Ending, Output, Piece, StopReason, Token};
pub use self::pooling::{Pooled, PoolingInput, PoolingJob};
use self::quotas::Quotas;
pub use self::repetition::RepetitionLimit;
pub use self::scores::ActivationChoice;
pub use self::workers::Workers;
use crate::adapters::{AdapterChoice, Adapters, Lease};
use crate::engine::Engine;
use crate::scheduler::{Request, Share};
use crate::telemetry::{Report, RequestLog, Span, Stage};
use crate::text::{GrammarSource, TextModel, TextModels};
use crate::types::error::{ErrorKind, Result};
use crate::types::identity::Identity;
use crate::types::options::{Limits, Options};
use crate::types::proto::{Head, ShardState, Task};

const MAX_COMPILE_TIME: Duration = Duration::from_secs(10);

pub struct Inference {
    pub limits: Limits,
    /// The base model's.
    pub heads: Vec<Arc<Head>>,
    pub adapters: Arc<Adapters>,
    pub engine: Engine,
    pub request_log: Option<Arc<RequestLog>>,
    pub workers: Workers,
    texts: Arc<TextModels>,
    limiter: Arc<ConcurrencyLimiter>,
    quotas: Quotas,
}

impl Inference {
    pub fn new(
        options: &Options,
        shard: &ShardState,
        texts: Arc<TextModels>,
        adapters: Arc<Adapters>,
        engine: Engine,
        request_log: Option<RequestLog>,
    ) -> Self {
        Self {
            limits: options.limits,
            heads: shard.heads.iter().cloned().map(Arc::new).collect(),
            texts,
            adapters,
            engine,
            request_log: request_log.map(Arc::new),
            limiter: ConcurrencyLimiter::new(
                options.limits.max_concurrent_requests,
                options.limits.max_requests_per_adapter,
            ),
            quotas: Quotas::default(),
            workers: Workers::new(options.validation_workers.get()),
        }
    }

    /// The adapter's own, or else the base model's.
    async fn text_model(&self, lease: Option<&Lease>) -> Result<Arc<TextModel>> {
        let Some(own) = lease.and_then(Lease::tokenizer).cloned() else { return Ok(self.texts.base.clone()) };
        if let Some(model) = self.texts.cached(&own) {
            return Ok(model);
        }
        let texts = self.texts.clone();
        let fault = |error| ErrorKind::Unservable.because(format!("the adapter cannot be used: {error:#}"));
        // Reading a tokenizer takes as long as the longest input.
        self.workers.read(usize::MAX, move || texts.model(&own).map_err(fault)).await
    }

    /// Works on `bytes` of input with the adapter's text model. Only an adapter needs a slot for that.
    pub async fn with_text<T: Send + 'static>(
        &self,
        adapter: AdapterChoice,
        caller: &Identity,
        report: Report,
        bytes: usize,
        work: impl FnOnce(&TextModel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let is_plain = self.adapters.name(&adapter).is_none() && adapter.digest.is_none();
        let admission =
            if is_plain { None } else { Some(self.admit(&[], 1, adapter, caller, report).await?) };
        let text = admission.as_ref().map_or(&self.texts.base, |admission| &admission.text).clone();
        self.workers.read(bytes, move || work(&text)).await
    }

    async fn tokenize<T: Send + 'static>(
        &self,
        admission: &Admission,
        bytes: usize,
        work: impl FnOnce(&TextModel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let text = admission.text.clone();
        admission.deadline.wait_for("a tokenizer", self.workers.read(bytes, move || work(&text))).await
    }

    pub async fn generate(&self, mut job: Job, report: Report) -> Result<Generation> {
        let sequence_count = job.inputs.len() * job.copies;
        let (field, limit) = (job.fields.input, self.limiter.most_for_one_request());
        if sequence_count > limit {
            let complaint = format!("may lead to at most {limit} sequences, but asks for {sequence_count}");
            return Err(ErrorKind::Validation.in_field(field, complaint));
        }
        let admission = self
            .admit(&[Task::Generate], sequence_count, std::mem::take(&mut job.adapter), &job.caller, report)
            .await?;
        let (rules, copies, limits) = (job.output.clone(), job.copies, self.limits);
        let beam_length_penalty = job.beam_length_penalty;
        let bytes = job.inputs.iter().map(Input::bytes).chain(job.bad_words.iter().map(String::len)).sum();
        let read = move |text: &TextModel| Ok((job.read_inputs(text, &limits)?, job));
        let (prompts, mut job) = self.tokenize(&admission, bytes, read).await?;
        admission.report.note_prompt(prompts.first().map_or("", |prompt| &prompt.text));
        let text = admission.text.clone();
        let sequences = match GrammarSource::new(job.constraint.take(), prompts[0].reply.clone()) {
            None => job.plan(prompts, None, &text),
            Some(source) => {
                let field = source.field();
                job.check_beside_grammar(field)?;
                let plan = move || {
                    source.check_copies(sequence_count)?;
                    Ok(job.plan(prompts, Some(text.compile(&source)?), &text))
                };
                let compiled = async {
                    self.workers.compile(MAX_COMPILE_TIME, plan).await.ok_or_else(|| {
                        let complaint = format!("took over {MAX_COMPILE_TIME:?} to compile. Make it simpler");
                        ErrorKind::Unservable.in_field(field, complaint)
                    })?
                };
                admission.deadline.wait_for("its grammar", compiled).await?
            }
        };
        let scoring = sequences.iter().enumerate().filter(|(_, planned)| planned.request.prompt_logprobs);
        let unscored = scoring.map(|(index, _)| (index, Vec::new())).collect();

        let medusa = self.adapters.medusa_for(admission.lease.as_ref());
        let (outputs, requests) = sequences
            .into_iter()
            .map(|planned| {
                let output = Output::new(planned.prompt, &planned.request.sampling, &rules);
                (output, (Request { medusa, ..planned.request }, planned.grammar))
            })
            .unzip();
        let vocabulary = admission.text.vocabulary();
        let (in_flight, released) = match beam_length_penalty {
            None => {
                (InFlightRequest::launch(&self.engine, admission, requests, copies).await?, VecDeque::new())
            }
            Some(penalty) => beam_search::run(&self.engine, admission, requests, copies, penalty).await?,
        };
        Ok(Generation {
            outputs,
            copies,
            vocabulary,
            unfinished: sequence_count,
            unscored,
            released,
            in_flight,
            request_log: self.request_log.clone(),
        })
    }

    /// For any one of `tasks`, or with none for whatever the adapter serves.
    async fn admit(
        &self,
        tasks: &[Task],
        slots: usize,
        mut adapter: AdapterChoice,
        caller: &Identity,
        report: Report,
    ) -> Result<Admission> {
        let deadline = QueueDeadline { arrived: Instant::now(), allowed: self.limits.max_queue_time };
        self.adapters.check_choice(&mut adapter, caller).await?;
        let name = self.adapters.name(&adapter);
        // Only an adapter can bring a head that the model lacks.
        if name.is_none() {
            heads::choose(&self.heads, tasks, None)?;
        }
        report.note_work(tasks.first().copied().unwrap_or(self.heads[0].task()), name.clone());
        let claim = self.quotas.claim(caller, slots)?;
        let share = caller.tenant.as_ref().map(|it| Share { tenant: caller.name.clone(), weight: it.weight });
        let slots =
            self.limiter.take(caller.name.clone(), name.as_ref().map(|name| name.id.clone()), slots)?;
        let waiting = name.map(|_| report.time(Stage::Adapter));
        let span = waiting.as_ref().map_or_else(Span::default, |waiting| waiting.span.clone());
        let lease = deadline.wait_for("its adapter", self.adapters.lease(adapter, &span)).await?;
        if let Some(lease) = &lease {
            report.note_digest(lease.digest());
        }
        let heads = lease.as_ref().and_then(Lease::heads).unwrap_or(&self.heads);
        let head = heads::choose(heads, tasks, lease.as_ref().map(|lease| &lease.name))?;
        let text = deadline.wait_for("its adapter", self.text_model(lease.as_ref())).await?;
        drop((waiting, span));
        let validating = Some(report.time(Stage::Validation));
        let (admitted, share) = (Instant::now(), share.unwrap_or_default());
        Ok(Admission { deadline, admitted, lease, text, head, report, validating, slots, claim, share })
    }
}
