//! A request's path between its API and the scheduler: admission, adapter, tokens, then results.

mod flight;
mod generation;
mod job;
mod output;

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Semaphore;

pub use self::flight::Timings;
use self::flight::{Admission, Flight};
pub use self::generation::Generation;
use self::job::check_tokens;
pub use self::job::{FieldNames, Input, Job, Prompt};
pub use self::output::{Ending, Output, Piece, Token};
use crate::adapters::{AdapterChoice, Adapters, Lease};
use crate::error::{ErrorKind, Result};
use crate::options::{Limits, Options};
use crate::proto::{ShardState, Task};
use crate::scheduler::{Event, Request};
use crate::shards::Engine;
use crate::telemetry::{RequestLog, metrics};
use crate::text::{Entity, StopMatcher, TextModel, TextModels, find_entities};

pub struct Inference {
    pub limits: Limits,
    pub task: Task,
    pub adapters: Arc<Adapters>,
    pub engine: Engine,
    pub request_log: Option<Arc<RequestLog>>,
    texts: Arc<TextModels>,
    labels: Vec<String>,
    places: Arc<Semaphore>,
    text_workers: Arc<Semaphore>,
    /// A grammar can take seconds to compile, which must not hold up the requests that have none.
    grammar_workers: Arc<Semaphore>,
}

/// An encoder's results, one for each input.
pub struct Encoded<T> {
    pub results: Vec<T>,
    pub token_count: usize,
    pub timings: Timings,
    pub adapter_digest: Option<String>,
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
            task: shard.task(),
            texts,
            adapters,
            engine,
            request_log: request_log.map(Arc::new),
            labels: shard.labels.clone(),
            places: Arc::new(Semaphore::new(options.limits.max_concurrent_requests)),
            text_workers: Arc::new(Semaphore::new(options.validation_workers.get())),
            grammar_workers: Arc::new(Semaphore::new(options.validation_workers.get())),
        }
    }

    /// The adapter's own, or else the base model's.
    pub async fn text_model(&self, lease: Option<&Lease>) -> Result<Arc<TextModel>> {
        let Some(own) = lease.and_then(Lease::own_text).cloned() else { return Ok(self.texts.base.clone()) };
        let texts = self.texts.clone();
        let fault = |error| ErrorKind::Unservable.because(format!("the adapter cannot be used: {error:#}"));
        on_worker(&self.text_workers, move || texts.model(&own).map_err(fault)).await
    }

    /// Runs slow text work on another thread.
    pub async fn with_text<T: Send + 'static>(
        &self,
        text: Arc<TextModel>,
        work: impl FnOnce(&TextModel) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        on_worker(&self.text_workers, move || work(&text)).await
    }

    pub async fn generate(&self, mut job: Job) -> Result<Generation> {
        let input_count = job.inputs.len();
        let admission = self.admit_job(&mut job, input_count).await?;
        self.generate_admitted(job, admission).await
    }

    /// For a caller who needs the adapter's text model to write the job's inputs.
    pub async fn admit_job(&self, job: &mut Job, input_count: usize) -> Result<Admission> {
        let sequence_count = input_count * job.copies;
        if sequence_count > self.limits.max_concurrent_requests {
            let (field, limit) = (job.fields.input, self.limits.max_concurrent_requests);
            let complaint = format!("may lead to at most {limit} sequences, but asks for {sequence_count}");
            return Err(ErrorKind::Validation.in_field(field, complaint));
        }
        self.admit(Task::Generate, sequence_count, std::mem::take(&mut job.adapter)).await
    }

    pub async fn generate_admitted(&self, mut job: Job, admission: Admission) -> Result<Generation> {
        let stops = StopMatcher::new(std::mem::take(&mut job.stops));
        let (keep_stop_text, copies, limits) = (job.keep_stop_text, job.copies, self.limits);
        let workers = if job.constraint.is_some() { &self.grammar_workers } else { &self.text_workers };
        let text = admission.text.clone();
        let sequences = on_worker(workers, move || job.plan(&text, &limits)).await?;
        let sequence_count = sequences.len();

        let (outputs, requests) = sequences
            .into_iter()
            .map(|planned| {
                let sampling = &planned.request.sampling;
                let seed = sampling.draw.then_some(sampling.seed);
                let output = Output::new(planned.prompt, seed, stops.clone(), keep_stop_text);
                (output, (planned.request, planned.grammar))
            })
            .unzip();
        Ok(Generation {
            outputs,
            copies,
            vocabulary: admission.text.vocabulary(),
            unfinished: sequence_count,
            flight: Flight::launch(&self.engine, admission, requests),
            request_log: self.request_log.clone(),
        })
    }

    pub async fn embed(
        &self,
        field: &'static str,
        inputs: Vec<Input>,
        adapter: AdapterChoice,
    ) -> Result<Encoded<Vec<f32>>> {
        let admission = self.admit(Task::Embed, 1, adapter).await?;
        let tokenize =
            |text: &TextModel| inputs.into_iter().map(|input| Ok(input.tokenize(text)?.0)).collect();
        let prompts = self.with_text(admission.text.clone(), tokenize).await?;
        self.encode(field, prompts, admission).await
    }

    pub async fn classify(
        &self,
        inputs: Vec<String>,
        adapter: AdapterChoice,
    ) -> Result<Encoded<Vec<Entity>>> {
        let admission = self.admit(Task::ClassifyTokens, 1, adapter).await?;
        let tokenize = |text: &TextModel| {
            inputs.into_iter().map(|input| Ok((text.encode_with_offsets(&input, true)?, input))).collect()
        };
        let inputs: Vec<_> = self.with_text(admission.text.clone(), tokenize).await?;
        let prompts = inputs.iter().map(|(encoding, _)| encoding.get_ids().to_vec()).collect();
        let Encoded { results, token_count, timings, adapter_digest } =
            self.encode("inputs", prompts, admission).await?;
        let entities = std::iter::zip(inputs, results)
            .map(|((encoding, input), scores)| find_entities(&input, &encoding, &scores, &self.labels))
            .inspect(|entities| metrics::observe_entities(entities.len()));
        Ok(Encoded { results: entities.collect(), token_count, timings, adapter_digest })
    }

    async fn encode(
        &self,
        field: &str,
        prompts: Vec<Vec<u32>>,
        admission: Admission,
    ) -> Result<Encoded<Vec<f32>>> {
        for prompt in &prompts {
            check_tokens(field, prompt, &admission.text, self.limits.max_input_length)?;
        }
        metrics::observe_inputs(prompts.iter().map(Vec::len));
        let token_count = prompts.iter().map(Vec::len).sum();
        let mut results = vec![Vec::new(); prompts.len()];
        let requests = prompts.into_iter().map(|prompt| (Request { prompt, ..Request::default() }, None));
        let mut flight = Flight::launch(&self.engine, admission, requests.collect());
        for _ in 0..results.len() {
            if let (index, Event::Encoded(values)) = flight.next().await? {
                results[index] = values;
            }
        }
        flight.succeed();
        let adapter_digest = flight.admission.lease.as_ref().map(|lease| lease.digest().into());
        Ok(Encoded { results, token_count, timings: flight.timings, adapter_digest })
    }

    async fn admit(&self, task: Task, places: usize, adapter: AdapterChoice) -> Result<Admission> {
        let arrived = Instant::now();
        if task != self.task {
            return Err(ErrorKind::Unservable.because(match self.task {
                Task::Generate => "this model only generates text. Use /generate or /v1/chat/completions",
                Task::Embed => "this model only makes embeddings. Use /embed or /v1/embeddings",
                Task::ClassifyTokens => "this model only classifies tokens. Use /classify or /classify_batch",
            }));
        }
        let places = self.places.clone().try_acquire_many_owned(places as u32).map_err(|_| {
            let limit = self.limits.max_concurrent_requests;
            ErrorKind::Overloaded
                .because(format!("the server is at its limit of {limit} requests. Retry shortly"))
        })?;
        let lease = self.adapters.lease(adapter).await?;
        let text = self.text_model(lease.as_ref()).await?;
        Ok(Admission { arrived, admitted: Instant::now(), lease, text, _places: places })
    }
}

async fn on_worker<T: Send + 'static>(
    workers: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let worker = workers.clone().acquire_owned().await;
    let outcome = tokio::task::spawn_blocking(move || {
        let _worker = worker;
        work()
    });
    outcome.await.map_err(|_| ErrorKind::Incomplete.because("the request's text could not be processed"))?
}
