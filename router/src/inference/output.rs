//! One sequence's output, as it grows from tokens into text.

use std::sync::Arc;

use super::Prompt;
use crate::scheduler::TokenLogprobs;
use crate::text::{Detokenizer, ReplyPart, Scan, StopMatcher, StoppingParser, Vocabulary};
use crate::types::proto::Sampling;

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Eos,
    StopSequence,
    Length,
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
    pub(super) prompt_logprobs: Arc<Vec<TokenLogprobs>>,
    /// Unset if the sequence is greedy.
    pub seed: Option<u64>,
    pub text: String,
    pub token_count: usize,
    pub skipped_count: usize,
    pub ending: Option<Ending>,
    logprob_sum: f64,
    detokenizer: Detokenizer,
    /// Those that apply to all of the output. The parser has the others.
    stops: StopMatcher,
    parser: Option<StoppingParser>,
    include_stop_sequence: bool,
    /// No stop sequence ends the output before it has more tokens than this.
    min_tokens: usize,
    at_start_of_text: bool,
}

impl Output {
    pub(super) fn new(
        prompt: Arc<Prompt>,
        sampling: &Sampling,
        stops: &[String],
        include_stop_sequence: bool,
    ) -> Self {
        let rules = &prompt.reply;
        let (stops, answer_stops) =
            stops.iter().cloned().partition(|stop| !rules.has_parts() || rules.has_marker_in(stop));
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
            include_stop_sequence,
        }
    }

    pub fn mean_logprob(&self) -> f64 {
        self.logprob_sum / self.token_count.max(1) as f64
    }

    /// Whether it has ended with calls, of which none is cut short.
    pub fn has_called(&self) -> bool {
        self.ending.is_some_and(|ending| ending != Ending::Length)
            && self.parser.as_ref().is_some_and(StoppingParser::has_whole_calls)
    }

    fn is_stop(&self, special_token: &str) -> bool {
        self.stops.is_stop(special_token) || self.parser.as_ref().is_some_and(|it| it.is_stop(special_token))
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
        self.ending = ending;
        let keeps_text = self.include_stop_sequence && self.prompt.stop_token_ids.contains(&scored.id);
        let special = vocabulary.is_special(scored.id) || (ending == Some(Ending::Eos) && !keeps_text);
        let may_stop = self.token_count > self.min_tokens;
        let own_text = special.then(|| vocabulary.text(scored.id).into_owned());
        if may_stop && ending != Some(Ending::Eos) && own_text.as_ref().is_some_and(|text| self.is_stop(text))
        {
            self.ending = Some(Ending::StopSequence);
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
            self.ending = Some(Ending::StopSequence);
        } else if self.ending.is_some() || special {
            // A special token may be a marker, which must not overtake the text before it.
            scan.cleared += &self.stops.finish();
        }
        let added = if self.include_stop_sequence { decoded.clone() } else { scan.cleared };
        self.text += &added;
        let is_last = self.ending.is_some();
        let parts = self.parser.as_mut().map(|it| it.push(&added, own_text.as_deref(), is_last, may_stop));
        if self.parser.as_ref().is_some_and(|parser| parser.has_stopped) {
            self.ending = Some(Ending::StopSequence);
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
