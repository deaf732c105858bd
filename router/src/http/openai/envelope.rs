//! Wraps the choices of a completion or a chat as one reply or as a stream of chunks.

use axum::response::Response;
use axum::response::sse::Event;
use serde::Serialize;
use utoipa::ToSchema;

use super::reporting::PromptReport;
use super::request::Delivery;
use super::{random_id, unix_time};
use crate::http::App;
use crate::http::errors::openai_body;
use crate::http::replies::{self, EventWriter, Headers, json_event};
use crate::inference::{Ending, Generation, Output, Piece, StopReason};
use crate::text::Vocabulary;
use crate::types::error::{ErrorKind, RequestError, Result};

/// Turns one sequence's pieces into one choice.
pub trait ChoiceWriter: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether a reply repeats its id as `request_id`.
    const HAS_REQUEST_ID: bool = false;
    type Chunk: Serialize + Send;
    type Choice: Serialize + Send + 'static;

    fn write(&mut self, piece: Piece, output: &Output, vocabulary: &Vocabulary) -> Self::Chunk;
    /// The last chunk of a sequence that a pause has ended.
    fn aborted(&self, index: usize) -> Self::Chunk;
    fn join(index: usize, chunks: Vec<Self::Chunk>) -> Self::Choice;

    /// What stands beside the choices, in a whole reply or its first chunk.
    fn report_prompt(&self, _: &Output, _: &Vocabulary) -> PromptReport {
        PromptReport::default()
    }

    fn completion_tokens(&self, output: &Output) -> usize {
        output.token_count
    }
}

#[derive(Serialize, ToSchema)]
pub struct Reply<Choice> {
    id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_id: Option<String>,
    object: &'static str,
    created: u64,
    /// The adapter that answered, or else the base model.
    model: String,
    /// The version of that adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    adapter_digest: Option<String>,
    system_fingerprint: String,
    #[serde(flatten)]
    prompt: PromptReport,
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
enum FinishReason {
    Stop,
    Length,
    ToolCalls,
    Repetition,
    Abort,
}

#[derive(Default, Serialize, ToSchema)]
pub struct Finish {
    finish_reason: Option<FinishReason>,
    /// The stop sequence or the stop token.
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<StopReason>,
}

impl Finish {
    pub const ABORTED: Self = Self { finish_reason: Some(FinishReason::Abort), stop_reason: None };
    pub const LENGTH: Self = Self { finish_reason: Some(FinishReason::Length), stop_reason: None };

    pub fn of(output: &Output) -> Self {
        let finish_reason = output.ending.map(|ending| match ending {
            _ if output.has_called() => FinishReason::ToolCalls,
            Ending::Eos | Ending::StopSequence => FinishReason::Stop,
            Ending::Length => FinishReason::Length,
            Ending::Repetition => FinishReason::Repetition,
        });
        Self { finish_reason, stop_reason: output.stop_reason.clone() }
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
    delivery: Delivery,
    writers: Vec<Writer>,
    has_begun: bool,
}

pub async fn run<Writer: ChoiceWriter>(
    app: &App,
    generation: Generation,
    delivery: Delivery,
    selection: Selection,
    new_writer: impl Fn(&Output) -> Writer,
) -> Result<Response> {
    let headers = Headers::of(&app.info.model_id, &generation);
    let envelope = Envelope {
        id: format!("{}-{}", Writer::ID_PREFIX, random_id(24)),
        created: unix_time(),
        model: app.name_of(generation.adapter_name()),
        copies: generation.copies,
        delivery,
        writers: generation.outputs.iter().map(new_writer).collect(),
        has_begun: false,
    };
    match delivery {
        Delivery::Whole => envelope.whole(generation, selection, headers).await,
        Delivery::Stream { .. } => Ok(replies::written_stream(headers, generation, envelope, Vec::new())),
    }
}

impl<Writer: ChoiceWriter> EventWriter for Envelope<Writer> {
    fn piece(&mut self, generation: &Generation, piece: Piece) -> Vec<Event> {
        let chunk = self.write(generation, piece);
        self.events(generation, vec![chunk], generation.is_finished())
    }

    fn failure(&mut self, generation: &Generation, error: RequestError) -> Vec<Event> {
        if error.kind != ErrorKind::Aborted {
            return vec![json_event(openai_body(error))];
        }
        let chunks = self.aborted(generation).map(|(_, chunk)| chunk).collect();
        self.events(generation, chunks, true)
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
        loop {
            match generation.next().await {
                Ok(Some(piece)) => chunks[piece.sequence].push(self.write(&generation, piece)),
                Ok(None) => break,
                Err(error) if error.kind == ErrorKind::Aborted => {
                    generation.report().note_error(error);
                    break self.aborted(&generation).for_each(|(index, chunk)| chunks[index].push(chunk));
                }
                Err(error) => return Err(error),
            }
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
        Ok(replies::json(headers, self.reply(&generation, Writer::OBJECT, choices, Some(usage))).await)
    }

    fn events(&mut self, generation: &Generation, choices: Vec<Writer::Chunk>, is_last: bool) -> Vec<Event> {
        let Delivery::Stream { usage_chunk, continuous_usage } = self.delivery else { return Vec::new() };
        let usage = (is_last || continuous_usage).then(|| self.usage(generation));
        let mut chunk =
            |choices, usage| json_event(self.reply(generation, Writer::CHUNK_OBJECT, choices, usage));
        // LoRAX's clients look for the usage on the last token's chunk.
        let mut events = vec![chunk(choices, usage.filter(|_| continuous_usage || !usage_chunk))];
        if is_last {
            events.extend(usage_chunk.then(|| chunk(Vec::new(), usage)));
            events.push(Event::default().data("[DONE]"));
        }
        events
    }

    fn aborted(&self, generation: &Generation) -> impl Iterator<Item = (usize, Writer::Chunk)> {
        let open = generation.outputs.iter().enumerate().filter(|(_, output)| output.ending.is_none());
        open.map(|(index, _)| (index, self.writers[index].aborted(index)))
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
        &mut self,
        generation: &Generation,
        object: &'static str,
        choices: Vec<Choice>,
        usage: Option<Usage>,
    ) -> Reply<Choice> {
        let prompt = match std::mem::replace(&mut self.has_begun, true) {
            false => self.writers[0].report_prompt(&generation.outputs[0], &generation.vocabulary),
            true => PromptReport::default(),
        };
        Reply {
            id: self.id.clone(),
            request_id: Writer::HAS_REQUEST_ID.then(|| self.id.clone()),
            adapter_digest: generation.adapter_digest().map(Into::into),
            prompt,
            object,
            created: self.created,
            model: self.model.clone(),
            system_fingerprint: concat!("graft-", env!("CARGO_PKG_VERSION")).into(),
            choices,
            usage,
        }
    }
}
