//! One sequence's output, as it grows from tokens into text.

use std::sync::Arc;

use serde::Serialize;
use utoipa::ToSchema;

use super::repetition::RepetitionDetector;
use super::{OutputRules, Prompt};
use crate::scheduler::TokenLogprobs;
use crate::text::{Detokenizer, ReplyPart, Scan, StopMatcher, StoppingParser, Vocabulary};
use crate::types::proto::Sampling;

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Eos,
    StopSequence,
    Length,
    Repetition,
}

/// Which of the caller's stops ended an output.
#[derive(Clone, Serialize, ToSchema)]
#[serde(untagged)]
pub enum StopReason {
    Text(String),
    Token(u32),
}

pub struct Token {
    pub scored: TokenLogprobs,
    /// The characters that it completes, up to the end of any stop sequence.
    pub text: String,
    pub special: bool,
}

/// A sampled token, and what it adds to the output.
pub struct Piece {
    pub sequence: usize,
    pub token: Token,
    /// Never a special token's text. It lags behind the tokens while a stop sequence may be forming.
    pub text: String,
    /// In place of that text, if the reply may have reasoning or calls.
    pub parts: Option<Vec<ReplyPart>>,
    pub ending: Option<Ending>,
}

pub struct Output {
    pub prompt: Arc<Prompt>,
    /// For the prompt's tokens after the first, if they were asked for. A prompt's copies share them.
    pub prompt_logprobs: Arc<Vec<TokenLogprobs>>,
    /// Unset if the sequence is greedy.
    pub seed: Option<u64>,
    pub text: String,
    pub token_count: usize,
    pub skipped_count: usize,
    pub ending: Option<Ending>,
    pub stop_reason: Option<StopReason>,
    logprob_sum: f64,
    detokenizer: Detokenizer,
    /// Those that apply to all of the output. The parser has the others.
    stops: StopMatcher,
    parser: Option<StoppingParser>,
    stop_token_ids: Vec<u32>,
    include_stop_sequence: bool,
    keeps_special_tokens: bool,
    repetition: Option<RepetitionDetector>,
    /// No stop sequence ends the output before it has more tokens than this.
    min_tokens: usize,
    at_start_of_text: bool,
}

impl Output {
    pub(super) fn new(prompt: Arc<Prompt>, sampling: &Sampling, own: &OutputRules) -> Self {
        let (rules, include_stop_sequence) = (&prompt.reply, own.include_stop_sequence);
        let (stops, answer_stops) =
            own.stops.iter().cloned().partition(|stop| !rules.has_parts() || rules.has_marker_in(stop));
        let parser = || StoppingParser::new(rules.clone(), answer_stops, include_stop_sequence);
        Self {
            parser: rules.has_parts().then(parser),
            at_start_of_text: prompt.output_stands_alone,
            prompt,
            prompt_logprobs: Arc::default(),
            seed: sampling.do_sample.then_some(sampling.seed),
            min_tokens: sampling.min_tokens as usize,
            text: String::new(),
            token_count: 0,
            skipped_count: 0,
            ending: None,
            logprob_sum: 0.0,
            detokenizer: Detokenizer::default(),
            stops: StopMatcher::new(stops),
            stop_reason: None,
            stop_token_ids: own.stop_token_ids.clone(),
            include_stop_sequence,
            keeps_special_tokens: own.keeps_special_tokens,
            repetition: own.repetition.map(RepetitionDetector::new),
        }
    }

    pub fn mean_logprob(&self) -> f64 {
        self.logprob_sum / self.token_count.max(1) as f64
    }

    /// Whether it has ended with calls, of which none is cut short.
    pub fn has_called(&self) -> bool {
        self.ending.is_some_and(|ending| matches!(ending, Ending::Eos | Ending::StopSequence))
            && self.parser.as_ref().is_some_and(StoppingParser::has_whole_calls)
    }

    fn is_stop(&self, special_token: &str) -> bool {
        self.stops.is_stop(special_token) || self.parser.as_ref().is_some_and(|it| it.is_stop(special_token))
    }

    fn stop_at(&mut self, stop: String) {
        (self.ending, self.stop_reason) = (Some(Ending::StopSequence), Some(StopReason::Text(stop)));
    }

    /// `ending` is the scheduler's, which knows nothing of stop sequences.
    pub(super) fn push(
        &mut self,
        sequence: usize,
        scored: TokenLogprobs,
        ending: Option<Ending>,
        vocabulary: &Vocabulary,
    ) -> Piece {
        self.token_count += 1;
        self.skipped_count += usize::from(scored.skipped);
        self.logprob_sum += f64::from(scored.logprob);
        let repeats = self.repetition.as_mut().is_some_and(|detector| detector.push(scored.id));
        self.ending = ending.or(repeats.then_some(Ending::Repetition));
        let (is_end, is_stop_token) = (ending == Some(Ending::Eos), self.stop_token_ids.contains(&scored.id));
        self.stop_reason = (is_end && is_stop_token).then_some(StopReason::Token(scored.id));
        let keeps_end = self.include_stop_sequence && (is_stop_token || self.keeps_special_tokens);
        let special =
            (vocabulary.is_special(scored.id) && !self.keeps_special_tokens) || (is_end && !keeps_end);
        let may_stop = self.token_count > self.min_tokens;
        let own_text = special.then(|| vocabulary.text(scored.id).into_owned());
        if let Some(text) = own_text.as_ref().filter(|text| may_stop && !is_end && self.is_stop(text)) {
            self.stop_at(text.clone());
        }

        let mut decoded =
            if special { String::new() } else { self.detokenizer.push(vocabulary.bytes(scored.id)) };
        if self.ending.is_some() {
            decoded += self.detokenizer.finish();
        }
        if !decoded.is_empty()
            && std::mem::take(&mut self.at_start_of_text)
            && vocabulary.drops_first_space
            && decoded.starts_with(' ')
        {
            decoded.remove(0);
        }
        let mut scan =
            if may_stop { self.stops.push(&decoded) } else { Scan { cleared: decoded.clone(), found: None } };
        if let Some(found) = scan.found {
            decoded.truncate(found.end);
            self.stop_at(found.stop);
        } else if self.ending.is_some() || special {
            // A special token may be a marker, which must not overtake the text before it.
            scan.cleared += &self.stops.finish();
        }
        let added = if self.include_stop_sequence { decoded.clone() } else { scan.cleared };
        self.text += &added;
        let is_last = self.ending.is_some();
        let parts = self.parser.as_mut().map(|it| it.push(&added, own_text.as_deref(), is_last, may_stop));
        if let Some(stop) = self.parser.as_ref().and_then(|parser| parser.stopped_at.clone()) {
            self.stop_at(stop);
        }
        let token = Token { scored, text: own_text.unwrap_or(decoded), special };
        Piece { sequence, token, text: added, parts, ending: self.ending }
    }

    /// Each of the prompt's tokens: its id, its text and, after the first, its score.
    pub fn scored_prompt(&self, vocabulary: &Vocabulary) -> Vec<(u32, String, Option<&TokenLogprobs>)> {
        let mut detokenizer = Detokenizer::default();
        let scores = std::iter::once(None).chain(self.prompt_logprobs.iter().map(Some));
        let tokens = self.prompt.tokens.iter().zip(scores);
        tokens.map(|(&id, score)| (id, detokenizer.push(vocabulary.bytes(id)), score)).collect()
    }
}
