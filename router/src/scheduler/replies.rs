//! Turns the shards' replies into events for the requests.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Event, RequestId, Scheduler, SentStep, TokenLogprobs};
use crate::types::proto::StepReply;

impl Scheduler {
    /// Takes the reply to the oldest step in flight. An error means that the shards cannot be trusted.
    pub fn complete(&mut self, reply: StepReply, took: Duration) -> Result<Vec<(RequestId, Event)>> {
        let SentStep { number, rows, prompt_tokens, .. } =
            self.in_flight.pop_front().context("a shard answered a step that was not sent")?;
        ensure!(reply.epoch == self.pending_step.epoch, "a shard answered in epoch {}", reply.epoch);
        ensure!(reply.number == number, "a shard answered step {} in place of {number}", reply.number);
        let positions: usize = rows.iter().map(|row| row.scores + row.sampled_positions()).sum();
        let outputs = rows.iter().filter(|row| row.pools).count();
        ensure!(
            reply.tokens.len() == positions
                && reply.logprobs.len() == positions
                && reply.outputs.len() == outputs
                && reply.drafts.len() == rows.iter().filter(|row| row.proposes).count(),
            "a shard's reply to step {number} does not match its rows"
        );
        if let Some(prompt_tokens) = prompt_tokens.filter(|_| !rows.is_empty()) {
            let encoding = Duration::try_from_secs_f32(reply.encoding_s).unwrap_or_default();
            self.prefill_budget.observe(prompt_tokens, took.saturating_sub(encoding));
        }

        let mut events = Vec::with_capacity(rows.len());
        let mut scored_tokens = unpack_tokens(&reply).into_iter();
        let (mut outputs, mut proposals) = (reply.outputs.into_iter(), reply.drafts.into_iter());
        let mut ranks = reply.ranks.iter();
        for (index, row) in rows.iter().enumerate() {
            let scores = scored_tokens.by_ref().take(row.scores);
            let scores: Vec<_> =
                scores.map(|it| TokenLogprobs { rank: ranks.next().copied(), ..it }).collect();
            let sampled: Vec<_> = scored_tokens.by_ref().take(row.sampled_positions()).collect();
            let output = row.pools.then(|| outputs.next()).flatten();
            let proposal = row.proposes.then(|| proposals.next()).flatten();
            let id = row.request;
            let sequence = self.running.get_mut(&id).filter(|found| found.was_placed_by(number));
            let failure = reply.failures.iter().find(|failure| failure.row as usize == index);
            if let (Some(states), Some(point)) = (&mut self.states, row.snapshot) {
                // A request that is gone may have failed in an earlier row, and so spoilt this one.
                states.finish_save(&point.hash, number, sequence.is_some() && failure.is_none());
            }
            let Some(sequence) = sequence else { continue };
            if let Some(failure) = failure {
                events.push((id, Event::Failed(failure.message.clone())));
            } else if let Some(output) = output {
                if self.config.has_kv_cache() {
                    sequence.settle_blocks(&mut self.pool, row.end);
                }
                events.push((id, Event::Pooled(output.values)));
            } else {
                if !scores.is_empty() {
                    events.push((id, sequence.accept_prompt_logprobs(scores)));
                }
                let tokens = sequence.accept_tokens(sampled, &row.drafts);
                sequence.proposed = proposal.unwrap_or_default().tokens;
                let accepted = tokens.len().saturating_sub(1);
                self.totals.draft_tokens += row.drafts.len() as u64;
                self.totals.accepted_draft_tokens += accepted as u64;
                sequence.settle_blocks(&mut self.pool, row.end + accepted);
                events.extend(tokens.into_iter().map(|event| (id, event)));
            }
            if events.last().is_some_and(|(owner, event)| *owner == id && event.is_last()) {
                self.take_off_shards(id);
            }
        }
        for encoded in reply.encoded_requests {
            let id = encoded.id;
            events.extend(self.finish_encoding(encoded, number).map(|failure| (id, failure)));
        }
        ensure!(!self.running.is_empty() || self.pool.in_use() == 0, "KV blocks have leaked");
        ensure!(self.state_slots_in_use() <= self.running.len(), "state slots have leaked");
        Ok(events)
    }
}

fn unpack_tokens(reply: &StepReply) -> Vec<TokenLogprobs> {
    // JSON has no infinity, and clients expect a number.
    let finite = |logprob: f32| logprob.max(f32::MIN);
    let mut counts = reply.top_counts.iter();
    let mut top_logprobs =
        std::iter::zip(&reply.top_tokens, &reply.top_logprobs).map(|(&id, &logprob)| (id, finite(logprob)));
    std::iter::zip(&reply.tokens, &reply.logprobs)
        .map(|(&id, &logprob)| TokenLogprobs {
            id,
            logprob: finite(logprob),
            skipped: false,
            rank: None,
            top_logprobs: top_logprobs.by_ref().take(counts.next().map_or(0, |&n| n as usize)).collect(),
        })
        .collect()
}
