//! Decides what each step computes. It has no I/O and no clock: events go in, and steps come out.

mod admission;
mod blocks;
#[cfg(test)]
mod fake_shard;
mod request;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};

use anyhow::{Context, Result, ensure};

use self::blocks::BlockPool;
pub use self::request::{AdapterHandle, Event, InstalledAdapter, Mask, Request, RequestId, ScoredToken};
use self::sequence::{Row, Sequence};
use crate::proto::{Step, StepReply};

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub kv_blocks: u32,
    pub block_tokens: usize,
    pub max_step_tokens: usize,
    pub steps_in_flight: usize,
    pub prefix_caching: bool,
    /// An encoder's row is a whole input. It uses no blocks, and yields a vector.
    pub encoder: bool,
}

/// Since the start.
#[derive(Default)]
pub struct Totals {
    pub preemptions: u64,
    pub cache_hit_tokens: u64,
}

pub struct Scheduler {
    pub totals: Totals,
    config: Config,
    pool: BlockPool,
    waiting: BTreeMap<RequestId, Sequence>,
    running: BTreeMap<RequestId, Sequence>,
    installed: HashSet<AdapterHandle>,
    suspects: BTreeSet<RequestId>,
    /// Whether the request that was next in line last found no room.
    short_of_blocks: bool,
    /// The next step, which gathers changes until it is sent.
    draft: Step,
    draft_rows: Vec<Row>,
    in_flight: VecDeque<(u64, Vec<Row>)>,
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        Self {
            totals: Totals::default(),
            config,
            pool: BlockPool::new(config.kv_blocks),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            installed: HashSet::new(),
            suspects: BTreeSet::new(),
            short_of_blocks: false,
            draft: Step::default(),
            draft_rows: Vec::new(),
            in_flight: VecDeque::new(),
        }
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    pub fn running_count(&self) -> usize {
        self.running.len()
    }

    pub fn held_tokens(&self) -> usize {
        (self.config.kv_blocks as usize - self.pool.available()) * self.config.block_tokens
    }

    /// It waits until its adapter is installed, which must then stay until the request ends.
    pub fn submit(&mut self, id: RequestId, request: Request) {
        self.waiting.insert(id, Sequence::new(id, request, self.config.block_tokens.max(1)));
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.remove(&id);
        self.take_off_shards(id);
    }

    pub fn set_mask(&mut self, id: RequestId, mask: Mask) {
        if let Some(sequence) = self.running.get_mut(&id).or(self.waiting.get_mut(&id)) {
            sequence.mask = Some(mask);
        }
    }

    pub fn install_adapter(&mut self, handle: AdapterHandle) {
        self.installed.insert(handle);
        self.draft.installed_adapters.push(handle);
    }

    pub fn offload_adapter(&mut self, handle: AdapterHandle) {
        self.withdraw_installation(handle);
        self.draft.offloaded_adapters.push(handle);
    }

    pub fn evict_adapter(&mut self, handle: AdapterHandle) {
        self.withdraw_installation(handle);
        self.draft.evicted_adapters.push(handle);
    }

    /// A step installs last, which would undo a later decision.
    fn withdraw_installation(&mut self, handle: AdapterHandle) {
        self.installed.remove(&handle);
        self.draft.installed_adapters.retain(|&installed| installed != handle);
    }

    /// Forgets all that the shards held: requests go on from their tokens, and adapters must be
    /// installed again. Returns the requests that are to blame, for the caller to cancel.
    pub fn lose_shards(&mut self) -> Vec<RequestId> {
        let present: BTreeSet<_> =
            self.in_flight.drain(..).flat_map(|(_, rows)| rows).map(|row| row.request).collect();
        for (id, mut sequence) in std::mem::take(&mut self.running) {
            sequence.release_blocks(&mut self.pool);
            self.waiting.insert(id, sequence);
        }
        self.pool = BlockPool::new(self.config.kv_blocks);
        self.draft = Step { number: self.draft.number, ..Step::default() };
        self.installed.clear();
        let mut culprits = Vec::new();
        for id in present {
            let Some(sequence) = self.waiting.get_mut(&id) else { continue };
            culprits.extend(sequence.is_suspect().then_some(id));
            sequence.crashes += 1;
            self.suspects.extend(sequence.is_suspect().then_some(id));
        }
        culprits
    }

    pub fn begin_epoch(&mut self, epoch: u64) {
        self.draft.epoch = epoch;
    }

    /// The step to send now, if there is anything to do and room for another in flight.
    pub fn next_step(&mut self) -> Option<Step> {
        if self.in_flight.len() >= self.config.steps_in_flight {
            return None;
        }
        if !self.try_a_suspect() {
            self.add_decoding_rows();
            let unfinished_prompts = self.unfinished_prompts();
            self.admit_short_prompts();
            unfinished_prompts.into_iter().for_each(|id| self.add_chunk(id));
            self.admit_in_turn();
        }
        let Step {
            requests, dropped_requests, evicted_adapters, offloaded_adapters, installed_adapters, ..
        } = &self.draft;
        let changes = [requests, dropped_requests, evicted_adapters, offloaded_adapters, installed_adapters];
        if changes.iter().all(|ids| ids.is_empty()) {
            return None;
        }
        let next = Step { epoch: self.draft.epoch, number: self.draft.number + 1, ..Step::default() };
        self.in_flight.push_back((self.draft.number, std::mem::take(&mut self.draft_rows)));
        Some(std::mem::replace(&mut self.draft, next))
    }

    fn budget_left(&self) -> usize {
        self.config.max_step_tokens - self.draft.tokens.len()
    }

    /// A request that is short of a block first waits for its token in flight. Were it to preempt
    /// itself and lose that token, it could do so for ever.
    fn add_decoding_rows(&mut self) {
        let mut next_id = 0;
        while self.budget_left() > 0
            && let Some((&id, sequence)) = self.running.range_mut(next_id..).next()
        {
            if sequence.unsent_tokens() == 1 && sequence.may_sample() {
                if sequence.grow(&mut self.pool) {
                    self.draft_rows.push(sequence.write_row(&mut self.draft, 1, true));
                } else if !sequence.has_sample_in_flight() {
                    // Rows are added oldest first, so the youngest has none in this step yet.
                    self.preempt_youngest();
                    continue;
                }
            }
            next_id = id + 1;
        }
    }

    fn unfinished_prompts(&self) -> Vec<RequestId> {
        self.running.iter().filter(|(_, sequence)| sequence.unsent_tokens() > 1).map(|(&id, _)| id).collect()
    }

    fn add_chunk(&mut self, id: RequestId) {
        let budget = self.budget_left();
        let Some(sequence) = self.running.get_mut(&id) else { return };
        let unsent = sequence.unsent_tokens();
        let length = budget.min(unsent.saturating_sub(usize::from(!sequence.may_sample())));
        if length > 0 {
            self.draft_rows.push(sequence.write_row(&mut self.draft, length, length == unsent));
        }
    }

    fn preempt_youngest(&mut self) {
        if let Some(&id) = self.running.keys().next_back()
            && let Some(sequence) = self.take_off_shards(id)
        {
            self.totals.preemptions += 1;
            self.waiting.insert(id, sequence);
        }
    }

    fn take_off_shards(&mut self, id: RequestId) -> Option<Sequence> {
        let mut sequence = self.running.remove(&id)?;
        sequence.release_blocks(&mut self.pool);
        self.draft.dropped_requests.push(id);
        Some(sequence)
    }

    /// Takes the reply to the oldest step in flight. An error means that the shards cannot be trusted.
    pub fn complete(&mut self, reply: StepReply) -> Result<Vec<(RequestId, Event)>> {
        let (number, rows) =
            self.in_flight.pop_front().context("a shard answered a step that was not sent")?;
        ensure!(reply.epoch == self.draft.epoch, "a shard answered in epoch {}", reply.epoch);
        ensure!(reply.number == number, "a shard answered step {} in place of {number}", reply.number);
        let positions: usize = rows.iter().map(|row| row.scores + usize::from(row.samples)).sum();
        let outputs = if self.config.encoder { rows.len() } else { 0 };
        ensure!(
            reply.tokens.len() == positions
                && reply.logprobs.len() == positions
                && reply.outputs.len() == outputs,
            "a shard's reply to step {number} does not match its rows"
        );

        let mut events = Vec::with_capacity(rows.len());
        let mut scored_tokens = unpack_tokens(&reply).into_iter();
        let mut outputs = reply.outputs.into_iter();
        for (index, row) in rows.iter().enumerate() {
            let scores: Vec<_> = scored_tokens.by_ref().take(row.scores).collect();
            let sampled = if row.samples { scored_tokens.next() } else { None };
            let output = outputs.next();
            let id = row.request;
            let Some(sequence) = self.running.get_mut(&id).filter(|found| found.was_placed_by(number)) else {
                continue;
            };
            if let Some(failure) = reply.failures.iter().find(|failure| failure.row as usize == index) {
                events.push((id, Event::Failed(failure.message.clone())));
            } else if let Some(output) = output {
                events.push((id, Event::Encoded(output.values)));
            } else {
                if self.config.prefix_caching {
                    sequence.publish_blocks(&mut self.pool, row.end);
                }
                if !scores.is_empty() {
                    events.push((id, sequence.accept_scores(scores)));
                }
                events.extend(sampled.map(|token| (id, sequence.accept_token(token))));
            }
            if events.last().is_some_and(|(owner, event)| *owner == id && event.is_last()) {
                self.take_off_shards(id);
            }
        }
        ensure!(!self.running.is_empty() || self.pool.is_all_available(), "KV blocks have leaked");
        Ok(events)
    }
}

fn unpack_tokens(reply: &StepReply) -> Vec<ScoredToken> {
    // JSON has no infinity, and clients expect a number.
    let finite = |logprob: f32| logprob.max(f32::MIN);
    let mut counts = reply.alternative_counts.iter();
    let mut alternatives = std::iter::zip(&reply.alternative_tokens, &reply.alternative_logprobs)
        .map(|(&id, &logprob)| (id, finite(logprob)));
    std::iter::zip(&reply.tokens, &reply.logprobs)
        .map(|(&id, &logprob)| ScoredToken {
            id,
            logprob: finite(logprob),
            alternatives: alternatives.by_ref().take(counts.next().map_or(0, |&n| n as usize)).collect(),
        })
        .collect()
}
