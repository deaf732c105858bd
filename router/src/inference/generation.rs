//! A running job. Dropping it cancels whatever has not ended.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::in_flight::InFlightRequest;
use super::output::{Ending, Output, Piece, Token};
use crate::adapters::Lease;
use crate::scheduler::Event;
use crate::telemetry::metrics::{self, SequenceCounts};
use crate::telemetry::{Report, RequestLog};
use crate::text::Vocabulary;
use crate::types::AdapterName;
use crate::types::error::Result;
use crate::types::stats::Timings;

pub struct Generation {
    /// Input by input, and copy by copy.
    pub outputs: Vec<Output>,
    pub copies: usize,
    pub vocabulary: Arc<Vocabulary>,
    pub(super) unfinished: usize,
    /// By the first copy of each prompt that it has yet to score: what the other copies made meanwhile.
    pub(super) unscored: HashMap<usize, Vec<(usize, Event)>>,
    pub(super) released: VecDeque<(usize, Event)>,
    pub(super) in_flight: InFlightRequest,
    pub(super) request_log: Option<Arc<RequestLog>>,
}

impl Generation {
    /// The next token of any sequence, or `None` once all have ended.
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        while !self.is_finished() {
            let (sequence, event) = self.next_event().await?;
            let output = &mut self.outputs[sequence];
            match event {
                Event::PromptLogprobs(scores) => Arc::make_mut(&mut output.prompt_logprobs).extend(scores),
                // Steps do not wait for text, so tokens may still arrive after a stop sequence.
                Event::Token { token, is_end_token, at_limit } if output.ending.is_none() => {
                    let ending = is_end_token.then_some(Ending::Eos).or(at_limit.then_some(Ending::Length));
                    let piece = output.push(sequence, token, ending, &self.vocabulary);
                    metrics::count_generated_token();
                    if piece.ending.is_some() {
                        self.end(sequence);
                    }
                    return Ok(Some(piece));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// A sequence's first token comes only once its prompt has all its scores.
    async fn next_event(&mut self) -> Result<(usize, Event)> {
        loop {
            if let Some(released) = self.released.pop_front() {
                return Ok(released);
            }
            let (sequence, event) = self.in_flight.next().await?;
            let first = sequence - sequence % self.copies;
            match self.unscored.get_mut(&first) {
                Some(held) if sequence != first => {
                    held.push((sequence, event));
                    continue;
                }
                Some(_) if matches!(event, Event::Token { .. }) => {
                    self.released.extend(self.unscored.remove(&first).into_iter().flatten());
                    let scores = self.outputs[first].prompt_logprobs.clone();
                    for copy in &mut self.outputs[first..first + self.copies] {
                        copy.prompt_logprobs = scores.clone();
                    }
                }
                _ => {}
            }
            return Ok((sequence, event));
        }
    }

    /// Runs to the end, and returns each sequence's tokens.
    pub async fn finish(&mut self) -> Result<Vec<Vec<Token>>> {
        let mut tokens: Vec<Vec<Token>> = self.outputs.iter().map(|_| Vec::new()).collect();
        while let Some(piece) = self.next().await? {
            tokens[piece.sequence].push(piece.token);
        }
        Ok(tokens)
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    pub fn adapter_name(&self) -> Option<&AdapterName> {
        self.in_flight.admission.lease.as_ref().map(|lease| &lease.name)
    }

    pub fn adapter_digest(&self) -> Option<&str> {
        self.in_flight.admission.lease.as_ref().map(Lease::digest)
    }

    /// How many of the prompts' tokens came from the prefix cache.
    pub fn cached_tokens(&self) -> usize {
        self.in_flight.cached_tokens()
    }

    pub fn timings(&self) -> Timings {
        self.in_flight.timings
    }

    pub fn report(&self) -> &Report {
        &self.in_flight.admission.report
    }

    fn end(&mut self, sequence: usize) {
        self.in_flight.submission.cancel(sequence);
        self.unfinished -= 1;
        let Output { prompt, token_count, skipped_count, text, .. } = &self.outputs[sequence];
        let counts = SequenceCounts {
            prompt_tokens: prompt.tokens.len(),
            max_new_tokens: prompt.max_new_tokens,
            generated_tokens: *token_count,
            skipped_tokens: *skipped_count,
        };
        metrics::observe_sequence(counts, self.in_flight.timings.inference);
        if let Some(log) = &self.request_log {
            let adapter_id = self.adapter_name().map_or("", |name| &name.id);
            log.post(prompt.tokens.len() + token_count, adapter_id, &prompt.text, text);
        }
        if self.is_finished() {
            self.in_flight.succeed();
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let Some(first) = self.outputs.first() else { return };
        let finish = first.ending.map(|ending| match ending {
            Ending::Eos => "eos_token",
            Ending::StopSequence => "stop_sequence",
            Ending::Length => "length",
            Ending::Repetition => "repetition",
        });
        let tokens = self.outputs.iter().map(|output| output.token_count).sum();
        self.report().note_output(tokens, &first.text, finish);
    }
}
