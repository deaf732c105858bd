//! Wraps the choices of a completion or a chat as one reply or as a stream of chunks.

use axum::response::Response;
use axum::response::sse::Event;
use serde::Serialize;
use utoipa::ToSchema;

use super::request::Delivery;
use super::{random_id, unix_time};
use crate::http::App;
use crate::http::errors::openai_body;
use crate::http::replies::{self, Headers, json_event};
use crate::inference::{Ending, Generation, Output, Piece};
use crate::text::Vocabulary;
use crate::types::error::Result;

/// Turns one sequence's pieces into one choice.
pub trait ChoiceWriter: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Chunk: Serialize + Send;
    type Choice: Serialize + Send + 'static;

    fn write(&mut self, piece: Piece, output: &Output, vocabulary: &Vocabulary) -> Self::Chunk;
    fn join(index: usize, chunks: Vec<Self::Chunk>) -> Self::Choice;

    fn completion_tokens(&self, output: &Output) -> usize {
        output.token_count
    }
}

#[derive(Serialize, ToSchema)]
pub struct Reply<Choice> {
    id: String,
    object: &'static str,
    created: u64,
    /// The adapter that answered, or else the base model.
    model: String,
    system_fingerprint: String,
    choices: Vec<Choice>,
    /// In a stream, null until the last chunk.
    usage: Option<Usage>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
struct PromptTokensDetails {
    /// Those that came from the prefix cache.
    cached_tokens: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = OpenAiFinishReason)]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

impl From<Ending> for FinishReason {
    fn from(ending: Ending) -> Self {
        if ending == Ending::Length { Self::Length } else { Self::Stop }
    }
}

/// Which of an input's sequences become choices, in a reply that is not streamed.
#[derive(Clone, Copy)]
pub enum Selection {
    All,
    /// Those with the highest mean log-probability, best first.
    Best(usize),
}

struct Envelope<Writer> {
    id: String,
    created: u64,
    model: String,
    copies: usize,
    writers: Vec<Writer>,
}

pub async fn run<Writer: ChoiceWriter>(
    app: &App,
    generation: Generation,
    delivery: Delivery,
    selection: Selection,
    new_writer: impl Fn(&Output) -> Writer,
) -> Result<Response> {
    let (adapter, copies) = (generation.adapter_name().cloned(), generation.copies);
    let characters =
        generation.outputs.iter().step_by(copies).map(|output| output.prompt.text.chars().count());
    let headers = Headers::new(&app.info.model_id, adapter.as_ref(), characters.sum())
        .with_digest(generation.adapter_digest());
    let mut envelope = Envelope {
        id: format!("{}-{}", Writer::ID_PREFIX, random_id(24)),
        created: unix_time(),
        model: adapter.map_or_else(|| app.info.model_id.clone(), |adapter| adapter.id),
        copies,
        writers: generation.outputs.iter().map(new_writer).collect(),
    };
    match delivery {
        Delivery::Whole => envelope.whole(generation, selection, headers).await,
        Delivery::Stream { usage_chunk } => {
            let render =
                move |generation: &Generation, piece| envelope.events(generation, piece, usage_chunk);
            let report = generation.report().clone();
            Ok(replies::event_stream(headers, replies::events(generation, render), openai_body, report))
        }
    }
}

impl<Writer: ChoiceWriter> Envelope<Writer> {
    async fn whole(
        mut self,
        mut generation: Generation,
        selection: Selection,
        headers: Headers,
    ) -> Result<Response> {
        let mut chunks: Vec<Vec<Writer::Chunk>> = self.writers.iter().map(|_| Vec::new()).collect();
        while let Some(piece) = generation.next().await? {
            chunks[piece.sequence].push(self.write(&generation, piece));
        }
        let mut choices = Vec::new();
        for first in (0..chunks.len()).step_by(self.copies) {
            let mut sequences: Vec<usize> = (first..first + self.copies).collect();
            if let Selection::Best(count) = selection {
                let score = |sequence: usize| generation.outputs[sequence].mean_logprob();
                sequences.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
                sequences.truncate(count);
            }
            for sequence in sequences {
                choices.push(Writer::join(choices.len(), std::mem::take(&mut chunks[sequence])));
            }
        }
        let usage = self.usage(&generation);
        let skipped = generation.outputs.iter().map(|output| output.skipped_count).sum();
        let headers =
            headers.with_tokens(generation.timings(), usage.prompt_tokens, usage.completion_tokens, skipped);
        Ok(replies::json(headers, self.reply(Writer::OBJECT, choices, Some(usage))).await)
    }

    fn events(&mut self, generation: &Generation, piece: Piece, usage_chunk: bool) -> Vec<Event> {
        let choices = vec![self.write(generation, piece)];
        let usage = generation.is_finished().then(|| self.usage(generation));
        let chunk = |choices, usage| json_event(self.reply(Writer::CHUNK_OBJECT, choices, usage));
        // LoRAX's clients look for the usage on the last token's chunk.
        let mut events = vec![chunk(choices, usage.filter(|_| !usage_chunk))];
        if usage.is_some() {
            events.extend(usage_chunk.then(|| chunk(Vec::new(), usage)));
            events.push(Event::default().data("[DONE]"));
        }
        events
    }

    fn write(&mut self, generation: &Generation, piece: Piece) -> Writer::Chunk {
        let sequence = piece.sequence;
        self.writers[sequence].write(piece, &generation.outputs[sequence], &generation.vocabulary)
    }

    fn usage(&self, generation: &Generation) -> Usage {
        let outputs = &generation.outputs;
        let prompt_tokens =
            outputs.iter().step_by(self.copies).map(|output| output.prompt.tokens.len()).sum();
        let completion_tokens =
            self.writers.iter().zip(outputs).map(|(it, output)| it.completion_tokens(output)).sum();
        Usage {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptTokensDetails { cached_tokens: generation.cached_tokens() },
        }
    }

    fn reply<Choice>(
        &self,
        object: &'static str,
        choices: Vec<Choice>,
        usage: Option<Usage>,
    ) -> Reply<Choice> {
        Reply {
            id: self.id.clone(),
            object,
            created: self.created,
            model: self.model.clone(),
            system_fingerprint: concat!("graft-", env!("CARGO_PKG_VERSION")).into(),
            choices,
            usage,
        }
    }
}
