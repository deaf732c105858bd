//! A shard for tests. A KV slot or a state slot holds a hash of all that came before it, so a row
//! that reads a stale, foreign or unwritten slot is caught.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{CacheGroup, Config, Request};
use crate::types::proto::{
    DraftTokens, EncodedRequest, NewRequest, PoolingOutput, RowFailure, StateCopy, Step, StepReply, Task,
};

pub const VOCABULARY: u32 = 4;
const FAVOURITE: u32 = 1;

fn mix(state: u64, value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    (state, value).hash(&mut hasher);
    hasher.finish()
}

/// The state after one more token. The shard never sees a salt, so tests repeat it in `top_k`.
/// Handles that are equal modulo two stand for the same weights.
fn advance(states: &mut Vec<u64>, token: u32, request: &NewRequest) {
    let adapted = request.adapter > 0 && states.len() >= request.adapter_start as usize;
    let salt = request.sampling.as_ref().unwrap().top_k;
    let image = request.images.iter().find(|span| span.positions().contains(&states.len()));
    states.push(mix(
        states.last().copied().unwrap_or(0),
        (token, salt, image.map(|span| span.cache_key()), adapted.then_some(request.adapter % 2)),
    ));
}

fn score(state: u64) -> f32 {
    -((state % 1000) as f32)
}

fn sample(state: u64, seed: u64, mask: Option<&[u8]>) -> u32 {
    let allowed: Vec<u32> =
        (0..VOCABULARY).filter(|id| mask.is_none_or(|mask| mask[0] >> id & 1 == 1)).collect();
    // Mostly the same token, so that drafts are often right.
    let (draw, favourite) = (mix(state, seed) as usize, FAVOURITE as usize);
    allowed[if seed == 0 || (draw >> 8).is_multiple_of(4) { draw } else { favourite } % allowed.len()]
}

/// The tests' grammar: never the same token twice running.
pub fn mask_after(token: u32) -> Vec<u8> {
    vec![!(1 << token)]
}

/// The prompt's scores and the tokens of a request that runs alone, in one pass.
pub fn expected_output(request: &Request) -> (Vec<f32>, Vec<u32>) {
    let (adapter, adapter_start) = request.adapter.as_ref().map_or((0, 0), |it| (it.handle, it.start as u32));
    let new = NewRequest {
        adapter,
        adapter_start,
        sampling: Some(request.sampling.clone()),
        images: request.images.clone(),
        ..NewRequest::default()
    };
    let mut states = Vec::new();
    request.prompt.iter().for_each(|&token| advance(&mut states, token, &new));
    let mut scores: Vec<f32> = states.iter().copied().map(score).collect();
    scores.truncate(if request.prompt_logprobs { request.prompt.len() - 1 } else { 0 });
    let mut tokens: Vec<u32> = Vec::new();
    let mut mask = request.first_mask.clone();
    while tokens.len() < request.max_new_tokens
        && !tokens.last().is_some_and(|id| request.end_tokens.contains(id))
    {
        let token = sample(states[states.len() - 1], request.sampling.seed, mask.as_deref());
        advance(&mut states, token, &new);
        mask = mask.map(|_| mask_after(token));
        tokens.push(token);
    }
    (scores, tokens)
}

struct Held {
    request: NewRequest,
    /// One for each computed position.
    states: Vec<u64>,
    table: Vec<u32>,
    last_sampled: Option<u32>,
    /// How many of the last positions were drafts, which the next row may take back.
    drafts: usize,
    has_failed: bool,
    /// How many more steps its images take: one for each.
    steps_to_encode: usize,
}

pub struct FakeShard {
    config: Config,
    slots: HashMap<(u32, usize), u64>,
    state_slots: Vec<Option<u64>>,
    requests: HashMap<u64, Held>,
    pub adapters: HashSet<u64>,
}

impl FakeShard {
    pub fn new(config: Config) -> Self {
        let state_slots = vec![None; config.state.slots as usize];
        Self {
            config,
            state_slots,
            slots: HashMap::new(),
            requests: HashMap::new(),
            adapters: HashSet::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// A request with `watermark` set fails in its first row, and all its rows leave rubbish in its slots.
    pub fn run(&mut self, step: &Step) -> StepReply {
        self.apply_changes(step);
        self.copy_states(&step.restored_states);
        assert!(step.tokens.len() <= self.config.max_step_tokens, "the step is over its budget");
        assert_eq!(step.requests.iter().collect::<HashSet<_>>().len(), step.requests.len());
        let mut reply = StepReply { epoch: step.epoch, number: step.number, ..StepReply::default() };
        let (mut tokens, mut blocks) = (step.tokens.iter(), step.new_blocks.iter());
        let mut targets = step.prompt_logprob_targets.iter();
        for (row, id) in step.requests.iter().enumerate() {
            let held = self.requests.get_mut(id).expect("the row's request was added");
            let sampling = held.request.sampling.clone().unwrap();
            let start = step.starts[row] as usize;
            let computed = held.states.len();
            assert!((computed - held.drafts..=computed).contains(&start), "rows must follow one another");
            assert_eq!(held.steps_to_encode, 0, "a row came before its images were encoded");
            for edge in [start, start + step.lengths[row] as usize] {
                let mut spans = held.request.images.iter().map(|span| span.positions());
                let is_cut = spans.any(|span| span.start < edge && edge < span.end);
                assert!(!(is_cut && self.config.images.bidirectional), "a row cuts an image");
            }
            held.states.truncate(start);
            held.drafts = step.draft_counts[row] as usize;
            for &token in tokens.by_ref().take(step.lengths[row] as usize) {
                assert!(token >= 0 || self.config.stages == 1, "the first stage never samples");
                let token = u32::try_from(token).unwrap_or_else(|_| held.last_sampled.unwrap());
                advance(&mut held.states, token, &held.request);
            }
            if self.config.is_recurrent() {
                assert_eq!(held.drafts, 0, "a state cannot take back a draft");
                let slot = &mut self.state_slots[held.request.state_slot as usize];
                if start > 0 && !held.has_failed {
                    assert_eq!(*slot, Some(held.states[start - 1]), "request {id} reads a wrong state");
                }
                *slot = held.states.last().copied().filter(|_| !sampling.watermark);
            }
            held.table.extend(blocks.by_ref().take(step.new_block_counts[row] as usize));
            if held.request.task() != Task::Generate {
                // In these tests only classifiers read the last token alone.
                assert!(held.request.cached_tokens.is_empty() || held.request.task() == Task::Classify);
                assert!(!step.samples[row]);
                let is_whole = held.states.len() == held.request.prompt_length as usize;
                assert!(is_whole || self.config.has_kv_cache());
                reply
                    .outputs
                    .extend(is_whole.then(|| PoolingOutput { values: vec![held.states.len() as f32] }));
            }
            let Config { block_size, cache_groups, kv_blocks, .. } = self.config;
            for (index, group) in cache_groups.iter().enumerate() {
                let first_seen = match group {
                    CacheGroup::FullAttention => 0,
                    CacheGroup::SlidingWindow(window) => (start + 1).saturating_sub(*window),
                };
                for (position, &state) in held.states.iter().enumerate().skip(first_seen).rev() {
                    let block = held.table[position / block_size * cache_groups.len() + index];
                    assert!(block < kv_blocks * cache_groups.len() as u32);
                    let (slot, state) = ((block, position % block_size), mix(state, index));
                    if position >= start {
                        self.slots.insert(slot, if sampling.watermark { 0 } else { state });
                    } else if !sampling.watermark {
                        assert_eq!(self.slots.get(&slot), Some(&state), "request {id} reads a wrong slot");
                    }
                }
            }
            let scored_end = held.states.len() - usize::from(step.samples[row]) - held.drafts;
            for &state in &held.states[scored_end - step.prompt_logprob_counts[row] as usize..scored_end] {
                reply.tokens.push(*targets.next().unwrap());
                reply.logprobs.push(score(state));
            }
            for &state in &held.states[scored_end..] {
                let mask = step.masks.iter().find(|mask| mask.row as usize == row);
                held.last_sampled = Some(sample(state, sampling.seed, mask.map(|mask| &mask.allowed[..])));
                reply.tokens.extend(held.last_sampled);
                reply.logprobs.push(0.0);
            }
            if sampling.watermark && !std::mem::replace(&mut held.has_failed, true) {
                reply.failures.push(RowFailure { row: row as u32, message: "NaN".into() });
            }
        }
        assert!(tokens.next().is_none() && blocks.next().is_none() && targets.next().is_none());
        for proposal in &step.proposals {
            assert!(self.adapters.contains(&proposal.adapter) && step.samples[proposal.row as usize]);
            reply.drafts.push(DraftTokens { tokens: vec![FAVOURITE; 3] });
        }
        self.copy_states(&step.saved_states);
        reply.encoded_requests = self.encode(&step.encoding_requests);
        reply
    }

    /// An image whose key is empty fails.
    fn encode(&mut self, ids: &[u64]) -> Vec<EncodedRequest> {
        let (mut encoded, mut work) = (Vec::new(), 1);
        for &id in ids {
            let held = self.requests.get_mut(&id).expect("the request to encode was added");
            let done = work.min(held.steps_to_encode);
            (work, held.steps_to_encode) = (work - done, held.steps_to_encode - done);
            let fails = held.request.images.iter().any(|span| span.cache_key().is_empty());
            let failure = if fails { "unreadable".into() } else { String::new() };
            encoded.extend((held.steps_to_encode == 0).then_some(EncodedRequest { id, failure }));
        }
        encoded
    }

    fn copy_states(&mut self, copies: &[StateCopy]) {
        for &StateCopy { source, target } in copies {
            assert!(self.config.state.can_copy && source != target);
            self.state_slots[target as usize] = self.state_slots[source as usize];
        }
    }

    fn apply_changes(&mut self, step: &Step) {
        for id in &step.dropped_requests {
            assert!(self.requests.remove(id).is_some(), "request {id} was dropped but not held");
        }
        self.adapters.retain(|handle| !step.evicted_adapters.contains(handle));
        self.adapters.extend(&step.installed_adapters);
        for request in step.added_requests.iter().cloned() {
            assert!(request.adapter == 0 || self.adapters.contains(&request.adapter));
            let mut states = Vec::new();
            request.cached_tokens.iter().for_each(|&token| advance(&mut states, token, &request));
            let cached = if self.config.images.cross_attention { 0 } else { states.len() };
            let steps_to_encode = request.images.iter().filter(|span| span.positions().end > cached).count();
            let (table, last_sampled) = (Vec::new(), None);
            let held =
                Held { request, states, table, last_sampled, drafts: 0, has_failed: false, steps_to_encode };
            let has_its_slot = |other: &Held| other.request.state_slot == held.request.state_slot;
            assert!(!self.config.is_recurrent() || !self.requests.values().any(has_its_slot));
            assert!(self.requests.insert(held.request.id, held).is_none(), "a request was added twice");
        }
    }
}
