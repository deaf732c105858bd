//! `/v1/completions`.

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::envelope::{self, ChoiceWriter, Finish, Reply, Selection};
use super::reporting::{PromptReport, Reporting, ReportingFields};
use super::request::{COMPLETION_TOKENS, Delivery, Prompts, SharedFields};
use crate::http::AppState;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::fields::controls::count;
use crate::http::server::body::JsonBody;
use crate::http::server::reports::ItsReport;
use crate::inference::{FieldNames, Job, Output, Piece};
use crate::scheduler::TokenLogprobs;
use crate::text::Vocabulary;
use crate::types::error::{Result, invalid};

#[derive(Deserialize, ToSchema)]
struct CompletionRequest {
    #[serde(flatten)]
    shared: SharedFields,
    #[serde(flatten)]
    reporting: ReportingFields,
    prompt: Prompts,
    /// Starts the text with the prompt. With `max_tokens` of zero, it only scores the prompt.
    echo: Option<bool>,
    /// Reports each token's log-probability, with this many of the likeliest tokens.
    logprobs: Option<LogprobCount>,
    /// Samples this many sequences, and returns the best `n`. Not for streams.
    #[schema(minimum = 1)]
    best_of: Option<i64>,
    /// Not served: it must be null or empty.
    suffix: Option<String>,
}

/// True is one, as it is for vLLM.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected an integer")]
enum LogprobCount {
    Number(i64),
    Switch(bool),
}

#[derive(Default, Serialize, ToSchema)]
struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    #[serde(flatten)]
    finish: Finish,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt: PromptReport,
}

/// A prompt's first token has no log-probabilities.
#[derive(Default, Serialize, ToSchema)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<serde_json::Value>)]
    top_logprobs: Vec<Option<IndexMap<String, f32>>>,
    /// In characters.
    text_offset: Vec<usize>,
}

/// Continue one prompt or several
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionRequest, responses(
    (status = 200, description = "The choices, or chunks of the same shape", content(
        (Reply<CompletionChoice> = "application/json"), (Reply<CompletionChoice> = "text/event-stream"))),
    (status = "4XX", description = "The request is refused", body = OpenAiErrorBody),
))]
pub(in crate::http) async fn complete(
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Response, OpenAiError> {
    let body = body?;
    SharedFields::check(&body)?;
    body.parse::<ReportingFields>()?;
    let CompletionRequest { shared, reporting, prompt, echo, logprobs, best_of, suffix } = body.parse()?;
    if suffix.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(invalid("suffix", "is not supported. Put the model's own markers in `prompt`").into());
    }
    let limits = &app.inference.limits;
    let (choices, delivery) = (shared.choice_count()?, shared.delivery());
    // One is the default of OpenAI's clients, whatever `n` is.
    let best_of = best_of.filter(|&best_of| best_of != 1);
    let copies = count("best_of", best_of, choices as i64..=limits.max_best_of.max(choices) as i64)?
        .unwrap_or(choices);
    if copies > choices && delivery != Delivery::Whole {
        return Err(invalid("best_of", "must equal `n` in a stream").into());
    }
    let echo = echo == Some(true);
    let logprobs = logprobs.and_then(|count| match count {
        LogprobCount::Number(count) => Some(count),
        LogprobCount::Switch(is_on) => is_on.then_some(1),
    });
    let logprobs = count("logprobs", logprobs, app.settings.logprob_counts())?;
    let max_tokens = count("max_tokens", shared.max_tokens, i64::from(!echo)..)?;
    let follows_vllm = app.settings.openai.sampling_defaults.is_some();
    let do_sample = follows_vllm || copies > 1 || shared.controls.temperature.is_some();
    let mut job = Job {
        inputs: prompt.into_inputs("prompt", limits.max_concurrent_requests)?,
        copies,
        max_new_tokens: follows_vllm.then_some(COMPLETION_TOKENS),
        prompt_logprobs: echo && logprobs.is_some(),
        fields: FieldNames { input: "prompt", max_new_tokens: "max_tokens" },
        ..shared.into_job(&app.settings, body.into_caller(), do_sample)?
    };
    // Every sequence samples a token, even where it is thrown away.
    job.limit_output(max_tokens.map(|count| count.max(1)));
    let reporting = reporting.apply(&mut job, logprobs, &app.settings)?;
    let writer = Writer { echo, reporting, prompt_only: max_tokens == Some(0), offset: 0 };
    let selection = if copies > choices { Selection::Best(choices) } else { Selection::All };
    Ok(envelope::run(&app, app.inference.generate(job, report).await?, delivery, selection, move |_| writer)
        .await?)
}

#[derive(Clone, Copy)]
struct Writer {
    /// Cleared once the prompt has been written.
    echo: bool,
    reporting: Reporting,
    prompt_only: bool,
    offset: usize,
}

impl Writer {
    fn empty_chunk(&self, index: usize, finish: Finish) -> CompletionChoice {
        let logprobs = self.reporting.logprobs.map(|_| CompletionLogprobs::default());
        let token_ids = self.reporting.token_ids.then(Vec::new);
        CompletionChoice { index, logprobs, finish, token_ids, ..CompletionChoice::default() }
    }

    fn report(
        &mut self,
        into: &mut CompletionLogprobs,
        (id, text): (u32, String),
        score: Option<&TokenLogprobs>,
        vocabulary: &Vocabulary,
    ) {
        into.text_offset.push(self.offset);
        into.tokens.push(self.reporting.id_name(id).unwrap_or(text));
        into.token_logprobs.push(score.map(|score| score.logprob));
        into.top_logprobs.push(score.map(|score| {
            let mut likeliest = IndexMap::new();
            let chosen = (score.id, score.logprob);
            let listed = score.top_logprobs.iter().take(self.reporting.logprobs.unwrap_or(0));
            let is_listed = listed.clone().any(|(id, _)| *id == score.id);
            for &(id, logprob) in listed.chain((!is_listed).then_some(&chosen)) {
                let name = self.reporting.id_name(id).unwrap_or_else(|| token_name(vocabulary.bytes(id)));
                let taken = format!("token_id:{id}");
                likeliest.insert(if likeliest.contains_key(&name) { taken } else { name }, logprob);
            }
            likeliest
        }));
    }
}

/// Its text or, if it holds part of a character, its bytes as OpenAI writes them.
fn token_name(bytes: &[u8]) -> String {
    let escaped = |_| bytes.iter().fold("bytes:".to_owned(), |name, byte| name + &format!("\\x{byte:02x}"));
    std::str::from_utf8(bytes).map_or_else(escaped, str::to_owned)
}

/// Takes a token's characters off a prompt, and counts them. Tokenizers add special tokens and
/// spaces that the prompt lacks.
fn take_token(prompt: &mut &str, token: &str, is_special: bool) -> usize {
    let written = match token.strip_prefix(' ') {
        _ if prompt.starts_with(token) => token,
        _ if is_special => "",
        Some(word) if !prompt.starts_with(' ') => word,
        _ => token,
    };
    let mut characters = prompt.chars();
    let length = characters.by_ref().take(written.chars().count()).count();
    *prompt = characters.as_str();
    length
}

impl ChoiceWriter for Writer {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    type Chunk = CompletionChoice;
    type Choice = CompletionChoice;

    fn write(&mut self, piece: Piece, output: &Output, vocabulary: &Vocabulary) -> CompletionChoice {
        let mut chunk = self.empty_chunk(piece.sequence, Finish::of(output));
        if output.token_count == 1 {
            chunk.prompt = self.reporting.prompt(output, vocabulary);
        }
        if std::mem::take(&mut self.echo) {
            // A placeholder becomes many tokens, and each needs its offset.
            chunk.text = match chunk.logprobs.is_some() && output.prompt.has_images() {
                true => output.scored_prompt(vocabulary).into_iter().map(|(_, text, _)| text).collect(),
                false => output.prompt.text.clone(),
            };
            if let Some(logprobs) = &mut chunk.logprobs {
                let mut rest = chunk.text.as_str();
                for (id, text, score) in output.scored_prompt(vocabulary) {
                    let length = take_token(&mut rest, &text, vocabulary.is_special(id));
                    self.report(logprobs, (id, text), score, vocabulary);
                    self.offset += length;
                }
                self.offset += rest.chars().count();
            }
        }
        if self.prompt_only {
            return CompletionChoice { finish: Finish::LENGTH, ..chunk };
        }
        chunk.text += &piece.text;
        chunk.token_ids.iter_mut().for_each(|ids| ids.push(piece.token.scored.id));
        if let Some(logprobs) = &mut chunk.logprobs {
            let length = if piece.token.special { 0 } else { piece.token.text.chars().count() };
            self.report(
                logprobs,
                (piece.token.scored.id, piece.token.text),
                Some(&piece.token.scored),
                vocabulary,
            );
            self.offset += length;
        }
        chunk
    }

    fn aborted(&self, index: usize) -> CompletionChoice {
        self.empty_chunk(index, Finish::ABORTED)
    }

    fn join(index: usize, chunks: Vec<CompletionChoice>) -> CompletionChoice {
        let mut chunks = chunks.into_iter();
        let mut choice = CompletionChoice { index, ..chunks.next().unwrap_or_default() };
        for chunk in chunks {
            choice.text += &chunk.text;
            choice.finish = chunk.finish;
            if let Some(more) = chunk.token_ids {
                choice.token_ids.get_or_insert_default().extend(more);
            }
            if let Some(more) = chunk.logprobs {
                let logprobs = choice.logprobs.get_or_insert_default();
                logprobs.tokens.extend(more.tokens);
                logprobs.token_logprobs.extend(more.token_logprobs);
                logprobs.top_logprobs.extend(more.top_logprobs);
                logprobs.text_offset.extend(more.text_offset);
            }
        }
        choice
    }

    fn completion_tokens(&self, output: &Output) -> usize {
        if self.prompt_only { 0 } else { output.token_count }
    }
}
