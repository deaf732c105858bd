//! The native API's replies.

use serde::Serialize;
use utoipa::ToSchema;

use super::request::ReplyOptions;
use crate::inference::{self, Ending, Generation, Output, Piece};
use crate::text::Vocabulary;

#[derive(Serialize, ToSchema)]
pub struct GenerateResponse {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize, ToSchema)]
struct Details {
    #[serde(flatten)]
    sequence: SequenceDetails,
    prompt_tokens: usize,
    /// Tokens that were won by speculation.
    skipped_tokens: usize,
    /// The sequences that lost, best first.
    #[serde(skip_serializing_if = "Option::is_none")]
    best_of_sequences: Option<Vec<BestOfSequence>>,
}

#[derive(Serialize, ToSchema)]
struct BestOfSequence {
    generated_text: String,
    #[serde(flatten)]
    sequence: SequenceDetails,
}

#[derive(Serialize, ToSchema)]
struct SequenceDetails {
    finish_reason: FinishReason,
    generated_tokens: usize,
    /// Null if the sequence is greedy.
    seed: Option<u64>,
    prefill: Vec<InputToken>,
    tokens: Vec<Token>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FinishReason {
    Length,
    EosToken,
    StopSequence,
}

#[derive(Serialize, ToSchema)]
struct Token {
    id: u32,
    /// The characters that this token completes.
    text: String,
    logprob: f32,
    special: bool,
    skipped: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    alternative_tokens: Option<Vec<AlternativeToken>>,
}

#[derive(Serialize, ToSchema)]
struct AlternativeToken {
    id: u32,
    text: String,
    logprob: f32,
}

#[derive(Serialize, ToSchema)]
struct InputToken {
    id: u32,
    text: String,
    /// Null for the first.
    logprob: Option<f32>,
}

#[derive(Serialize, ToSchema)]
pub struct StreamResponse {
    token: Token,
    /// Null until the last event.
    generated_text: Option<String>,
    details: Option<StreamDetails>,
}

#[derive(Serialize, ToSchema)]
struct StreamDetails {
    finish_reason: FinishReason,
    prompt_tokens: usize,
    generated_tokens: usize,
    seed: Option<u64>,
}

impl ReplyOptions {
    /// `best` and `others` are sequences with their tokens.
    pub fn response<'a>(
        &self,
        best: (&Output, Vec<inference::Token>),
        others: impl ExactSizeIterator<Item = (&'a Output, Vec<inference::Token>)>,
        vocabulary: &Vocabulary,
    ) -> GenerateResponse {
        let (output, tokens) = best;
        let loser = |(output, tokens)| BestOfSequence {
            generated_text: self.text(output),
            sequence: self.sequence(output, tokens, vocabulary),
        };
        let details = self.details.then(|| Details {
            sequence: self.sequence(output, tokens, vocabulary),
            prompt_tokens: output.prompt.tokens.len(),
            skipped_tokens: output.skipped_count,
            best_of_sequences: (others.len() > 0).then(|| others.map(loser).collect()),
        });
        GenerateResponse { generated_text: self.text(output), details }
    }

    pub fn event(&self, generation: &Generation, piece: Piece) -> StreamResponse {
        let ended = piece.ending.map(|_| &generation.outputs[piece.sequence]);
        StreamResponse {
            token: self.token(piece.token, &generation.vocabulary),
            generated_text: ended.map(|output| self.text(output)),
            details: ended.filter(|_| self.details).map(|output| StreamDetails {
                finish_reason: finish_reason(output),
                prompt_tokens: output.prompt.tokens.len(),
                generated_tokens: output.token_count,
                seed: output.seed,
            }),
        }
    }

    fn text(&self, output: &Output) -> String {
        self.prefix.clone() + &output.text
    }

    fn sequence(
        &self,
        output: &Output,
        tokens: Vec<inference::Token>,
        vocabulary: &Vocabulary,
    ) -> SequenceDetails {
        let prefill = if self.prefill { output.scored_prompt(vocabulary) } else { Vec::new() };
        SequenceDetails {
            finish_reason: finish_reason(output),
            generated_tokens: output.token_count,
            seed: output.seed,
            prefill: prefill
                .into_iter()
                .map(|(id, text, score)| InputToken { id, text, logprob: score.map(|score| score.logprob) })
                .collect(),
            tokens: tokens.into_iter().map(|token| self.token(token, vocabulary)).collect(),
        }
    }

    fn token(&self, token: inference::Token, vocabulary: &Vocabulary) -> Token {
        let alternative =
            |&(id, logprob): &(u32, f32)| AlternativeToken { id, text: vocabulary.text(id).into(), logprob };
        Token {
            id: token.scored.id,
            text: token.text,
            logprob: token.scored.logprob,
            special: token.special,
            skipped: token.scored.skipped,
            alternative_tokens: self
                .top_logprobs
                .then(|| token.scored.top_logprobs.iter().map(alternative).collect()),
        }
    }
}

/// In this API the limit comes first, even if the last token allowed is also an ending of its own.
fn finish_reason(output: &Output) -> FinishReason {
    match output.ending.filter(|_| output.token_count < output.prompt.max_new_tokens) {
        Some(Ending::Eos) => FinishReason::EosToken,
        Some(Ending::StopSequence) => FinishReason::StopSequence,
        Some(Ending::Length | Ending::Repetition) | None => FinishReason::Length,
    }
}
