//! A request's path between its API and the scheduler: admission, adapter, tokens, then results.

mod beam_search;
mod concurrency;
mod generation;
mod heads;
mod image_files;
mod images;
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
use self::images::{HeldImages, Images};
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
use crate::shards::Shards;
use crate::telemetry::{Report, RequestLog, Span, Stage};
use crate::text::{GrammarSource, TextModel, TextModels, has_markdown_image};
use crate::types::error::{ErrorKind, Result};
use crate::types::identity::Identity;
use crate::types::options::{Limits, Options};
use crate::types::proto::{Head, Task};

const MAX_COMPILE_TIME: Duration = Duration::from_secs(10);

pub struct Inference {
    pub limits: Limits,
    /// The base model's.
    pub heads: Vec<Arc<Head>>,
    pub adapters: Arc<Adapters>,
    pub engine: Engine,
    pub request_log: Option<Arc<RequestLog>>,
    pub workers: Workers,
    /// Unset if the server takes none.
    pub images: Option<Images>,
    texts: Arc<TextModels>,
    limiter: Arc<ConcurrencyLimiter>,
    quotas: Quotas,
}

impl Inference {
    pub fn new(
        options: &Options,
        shards: &Arc<Shards>,
        texts: Arc<TextModels>,
        adapters: Arc<Adapters>,
        engine: Engine,
        request_log: Option<RequestLog>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            limits: options.limits,
            images: Images::new(options, shards, &adapters.store)?,
            heads: shards.state.heads.iter().cloned().map(Arc::new).collect(),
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
        })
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

    pub fn has_images(&self, input: &Input) -> bool {
        match input {
            Input::Text(text) => self.images.is_some() && has_markdown_image(text),
            Input::Chat(conversation) => conversation.images.first().is_some(),
            Input::Tokens(_) => false,
        }
    }

    /// The tokens of a job's one input, within `longest`, and the text model that they are from. Images are
    /// work for the store and a shard, so this takes a slot as generation does.
    pub async fn tokenize_with_images(
        &self,
        job: Job,
        longest: usize,
        report: Report,
    ) -> Result<(Vec<u32>, Arc<TextModel>)> {
        let limits = Limits { max_input_length: longest, max_total_tokens: longest + 1, ..self.limits };
        let (admission, _, mut prompts) = self.read_prompts(job, &[], 1, limits, report).await?;
        Ok((prompts.swap_remove(0).tokens, admission.text))
    }

    /// Admits a job, and turns its inputs into prompts that are within the `limits`.
    async fn read_prompts(
        &self,
        mut job: Job,
        tasks: &[Task],
        slots: usize,
        limits: Limits,
        report: Report,
    ) -> Result<(Admission, Job, Vec<Prompt>)> {
        let bytes = job.inputs.iter().map(Input::bytes).chain(job.bad_words.iter().map(String::len)).sum();
        let images = self.images.as_ref().filter(|_| job.inputs.iter().any(|input| self.has_images(input)));
        let held = images.map(|images| images.reserve(bytes)).transpose()?;
        let mut admission =
            self.admit(tasks, slots, std::mem::take(&mut job.adapter), &job.caller, report).await?;
        admission.images = held.unwrap_or_default();
        let placeholder = images.map(|images| images.vision.placeholder.clone());
        let read = move |text: &TextModel| Ok((job.read_inputs(text, placeholder.as_deref(), &limits)?, job));
        let (mut prompts, job) = self.tokenize(&admission, bytes, read).await?;
        admission.report.note_prompt(prompts.first().map_or("", |prompt| &prompt.text));
        if let Some(images) = images {
            let (field, cache_salt) = (job.fields.input, job.caller.cache_salt(&job.cache_salt));
            let unexpanded = prompts.iter().filter_map(|prompt| prompt.unexpanded.as_ref());
            images.check_count(field, unexpanded.map(|prompt| prompt.images.len()).sum())?;
            for prompt in &mut prompts {
                let Some(unexpanded) = prompt.unexpanded.take() else { continue };
                let expanded = images.expand(unexpanded, &cache_salt, &mut admission).await?;
                images.check_step_size(field, &expanded)?;
                job.take_expanded(prompt, expanded, &limits)?;
            }
        }
        prompts.iter_mut().try_for_each(|prompt| job.fit_output(prompt, &limits))?;
        Ok((admission, job, prompts))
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

    pub async fn generate(&self, job: Job, report: Report) -> Result<Generation> {
        let sequence_count = job.inputs.len() * job.copies;
        let (field, limit) = (job.fields.input, self.limiter.most_for_one_request());
        if sequence_count > limit {
            let complaint = format!("may lead to at most {limit} sequences, but asks for {sequence_count}");
            return Err(ErrorKind::Validation.in_field(field, complaint));
        }
        let (admission, mut job, prompts) =
            self.read_prompts(job, &[Task::Generate], sequence_count, self.limits, report).await?;
        let (rules, copies, beam_length_penalty) = (job.output.clone(), job.copies, job.beam_length_penalty);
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
        let images = HeldImages::default();
        Ok(Admission {
            deadline,
            admitted,
            lease,
            text,
            head,
            report,
            validating,
            slots,
            claim,
            share,
            images,
        })
    }
}
