//! Requests for any task but generation: embeddings, classes, entities and the scores of pairs.

use std::sync::Arc;

use super::in_flight::{Admission, InFlightRequest};
use super::job::{check_length, check_tokens, too_long};
use super::scores::{OutputOptions, cosine};
use super::{Inference, Input};
use crate::adapters::AdapterChoice;
use crate::scheduler::{Event, Request};
use crate::telemetry::{Report, metrics};
use crate::text::{
    Entity, InputOptions, Instruction, PoolingEncoder, PoolingPrompt, TextModel, find_entities,
};
use crate::types::error::{ErrorKind, Result, invalid};
use crate::types::identity::Identity;
use crate::types::proto::{Head, Task};
use crate::types::stats::Timings;

/// The most numbers in a request's results. They take some 200 MB as JSON.
const MAX_VALUES: usize = 1 << 24;

pub enum PoolingInput {
    One(Input),
    Pair(String, String),
}

/// All of a request but its inputs.
#[derive(Default)]
pub struct PoolingJob {
    /// The caller's name for the inputs.
    pub field: &'static str,
    pub adapter: AdapterChoice,
    pub input: InputOptions,
    pub output: OutputOptions,
    pub caller: Identity,
    pub cache_salt: String,
}

pub struct Pooled<T> {
    /// One for each input.
    pub results: Vec<T>,
    pub head: Arc<Head>,
    pub token_count: usize,
    pub timings: Timings,
    pub adapter_digest: Option<String>,
}

impl PoolingInput {
    fn bytes(&self) -> usize {
        match self {
            Self::One(input) => input.bytes(),
            Self::Pair(first, second) => first.len() + second.len(),
        }
    }

    fn encode(self, encoder: &PoolingEncoder) -> Result<PoolingPrompt> {
        match self {
            Self::One(Input::Text(text)) => encoder.text(&text),
            Self::One(Input::Tokens(tokens)) => Ok(encoder.tokens(&tokens)),
            Self::One(Input::Chat(conversation)) => encoder.chat(*conversation),
            Self::Pair(first, second) => encoder.pair(&first, &second),
        }
    }
}

impl<T> Pooled<T> {
    fn map<U>(self, change: impl FnOnce(Vec<T>, &Head) -> Vec<U>) -> Pooled<U> {
        let Self { results, head, token_count, timings, adapter_digest } = self;
        Pooled { results: change(results, &head), head, token_count, timings, adapter_digest }
    }
}

impl Inference {
    /// With the first head that serves any of `tasks`.
    pub async fn pool(
        &self,
        tasks: &[Task],
        inputs: Vec<PoolingInput>,
        mut job: PoolingJob,
        report: Report,
    ) -> Result<Pooled<Vec<f32>>> {
        let admission = self.admit(tasks, 1, std::mem::take(&mut job.adapter), &job.caller, report).await?;
        job.output.check(&admission.head)?;
        self.pool_inputs(inputs, job, admission).await
    }

    /// A cross-encoder reads each pair. An embedder gives the cosine of the two texts' vectors.
    pub async fn score(
        &self,
        pairs: Vec<(String, String)>,
        mut job: PoolingJob,
        report: Report,
    ) -> Result<Pooled<f32>> {
        let tasks = [Task::Classify, Task::Embed];
        let admission = self.admit(&tasks, 1, std::mem::take(&mut job.adapter), &job.caller, report).await?;
        if admission.head.task() == Task::Embed {
            return self.compare(pairs, job, admission).await;
        }
        if let labels @ 2.. = admission.head.width {
            return Err(ErrorKind::Unservable.because(format!(
                "a score needs a classifier with one label, and this one has {labels}. Send the pairs to /predict"
            )));
        }
        let inputs = pairs.into_iter().map(|(query, document)| PoolingInput::Pair(query, document)).collect();
        Ok(self.pool_inputs(inputs, job, admission).await?.map(|scores, _| scores.concat()))
    }

    pub async fn find_entities(
        &self,
        texts: Vec<String>,
        mut job: PoolingJob,
        report: Report,
    ) -> Result<Pooled<Vec<Entity>>> {
        if job.input != InputOptions::default() {
            let complaint =
                "is read whole to find entities. Leave out truncation and prompts, or use /pooling";
            return Err(invalid(job.field, complaint));
        }
        let adapter = std::mem::take(&mut job.adapter);
        let admission = self.admit(&[Task::ClassifyTokens], 1, adapter, &job.caller, report).await?;
        admission.report.note_prompt(texts.first().map_or("", String::as_str));
        let (bytes, field, longest) =
            (texts.iter().map(String::len).sum(), job.field, self.limits.max_input_length);
        let tokenize = move |model: &TextModel| {
            let read = |text: String| {
                check_length(field, &text, model, longest)?;
                let (tokens, first, encoding) = model.frame_with_offsets(&text)?;
                check_tokens(field, &tokens, model, longest)?;
                Ok((PoolingPrompt { tokens, ..PoolingPrompt::default() }, (text, first, encoding)))
            };
            texts.into_iter().map(read).collect()
        };
        let (prompts, texts): (Vec<_>, Vec<_>) = self.tokenize(&admission, bytes, tokenize).await?;
        Ok(self.run(prompts, &job, admission).await?.map(|results, head| {
            std::iter::zip(texts, results)
                .map(|((text, first, encoding), scores)| {
                    find_entities(&text, &encoding, &scores[first * head.labels.len()..], &head.labels)
                })
                .inspect(|entities| metrics::observe_entities(entities.len()))
                .collect()
        }))
    }

    async fn pool_inputs(
        &self,
        inputs: Vec<PoolingInput>,
        job: PoolingJob,
        admission: Admission,
    ) -> Result<Pooled<Vec<f32>>> {
        if let Some(PoolingInput::One(Input::Text(text)) | PoolingInput::Pair(text, _)) = inputs.first() {
            admission.report.note_prompt(text);
        }
        let (field, options, longest) = (job.field, job.input.clone(), self.limits.max_input_length);
        let bytes = inputs.iter().map(PoolingInput::bytes).sum();
        let tokenize = move |model: &TextModel| {
            let encoder = PoolingEncoder::new(model, &options, longest)?;
            inputs.into_iter().map(|input| checked(field, input.encode(&encoder)?, model, longest)).collect()
        };
        let prompts = self.tokenize(&admission, bytes, tokenize).await?;
        self.run(prompts, &job, admission).await
    }

    /// Each side takes the model's prompt for it, and a query that repeats is embedded once.
    async fn compare(
        &self,
        pairs: Vec<(String, String)>,
        job: PoolingJob,
        admission: Admission,
    ) -> Result<Pooled<f32>> {
        admission.report.note_prompt(pairs.first().map_or("", |(query, _)| query));
        let named =
            |name: &str| InputOptions { instruction: Instruction::Named(name.into()), ..job.input.clone() };
        let is_chosen = job.input.instruction != Instruction::Default;
        let sides = (if is_chosen { job.input.clone() } else { named("query") }, named("document"));
        let (field, longest) = (job.field, self.limits.max_input_length);
        let bytes = pairs.iter().map(|(query, document)| query.len() + document.len()).sum();
        let tokenize = move |model: &TextModel| {
            let queries = PoolingEncoder::new(model, &sides.0, longest)?;
            let documents = PoolingEncoder::new(model, &sides.1, longest)?;
            let (mut prompts, mut places) = (Vec::new(), Vec::new());
            for run in pairs.chunk_by(|one, next| one.0 == next.0) {
                let query = prompts.len();
                prompts.push(checked(field, queries.text(&run[0].0)?, model, longest)?);
                for (_, document) in run {
                    places.push((query, prompts.len()));
                    prompts.push(checked(
                        field,
                        documents.text(documents.document(document)?)?,
                        model,
                        longest,
                    )?);
                }
            }
            Ok((prompts, places))
        };
        let (prompts, places) = self.tokenize(&admission, bytes, tokenize).await?;
        let embedded = self.run(prompts, &job, admission).await?;
        let similarities = move |vectors: Vec<Vec<f32>>, _: &Head| {
            places.into_iter().map(|(query, document)| cosine(&vectors[query], &vectors[document])).collect()
        };
        Ok(embedded.map(similarities))
    }

    async fn run(
        &self,
        prompts: Vec<PoolingPrompt>,
        job: &PoolingJob,
        admission: Admission,
    ) -> Result<Pooled<Vec<f32>>> {
        let head = admission.head.clone();
        let token_count = prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let values =
            head.width as usize * if head.task().is_per_token() { token_count } else { prompts.len() };
        if values > MAX_VALUES {
            let complaint =
                format!("would give {values} numbers, and at most {MAX_VALUES} are sent. Split it");
            return Err(invalid(job.field, complaint));
        }
        metrics::observe_inputs(prompts.iter().map(|prompt| prompt.tokens.len()));

        let mut results = vec![Vec::new(); prompts.len()];
        let cache_salt = job.caller.cache_salt(&job.cache_salt);
        let requests = prompts.into_iter().map(|prompt| (request(prompt, &head, cache_salt.clone()), None));
        let mut in_flight = InFlightRequest::launch(&self.engine, admission, requests.collect(), 1).await?;
        for _ in 0..results.len() {
            if let (index, Event::Pooled(mut values)) = in_flight.next().await? {
                job.output.apply(&head, &mut values);
                results[index] = values;
            }
        }
        in_flight.succeed();
        let adapter_digest = in_flight.admission.lease.as_ref().map(|lease| lease.digest().into());
        Ok(Pooled { results, head, token_count, timings: in_flight.timings, adapter_digest })
    }
}

fn checked(field: &str, prompt: PoolingPrompt, model: &TextModel, longest: usize) -> Result<PoolingPrompt> {
    if prompt.tokens.len() > longest {
        let complaint =
            format!("must have from 1 to {longest} tokens, but has more. Shorten it, or set `truncate`");
        return Err(too_long(field, complaint));
    }
    check_tokens(field, &prompt.tokens, model, longest).map(|()| prompt)
}

fn request(prompt: PoolingPrompt, head: &Head, cache_salt: String) -> Request {
    let PoolingPrompt { mut tokens, second_segment, instruction_length } = prompt;
    // Later tokens change nothing in a decoder, so this is the same as to read an earlier one.
    tokens.truncate(tokens.iter().rposition(|&token| Some(token) != head.pad_token).unwrap_or(0) + 1);
    Request {
        task: head.task(),
        prompt: tokens,
        cache_salt,
        reads_last_token_only: head.reads_last_token_only,
        second_segment,
        instruction_length,
        ..Request::default()
    }
}
