//! One request's progress: the tokens that are known, and how many have been sent to be computed.

use std::ops::Range;

use super::block_table::BlockTable;
use super::blocks::{BlockHash, BlockPool};
use super::prompt_lookup::PromptLookup;
use super::request::{Event, Request, TokenLogprobs};
use super::snapshots::{HeldState, SnapshotPoint};
use super::state_slots::StatePool;
use super::{Config, ImageAttention, Share};
use crate::types::proto::{ImageSpan, NewRequest, Step, TokenMask};
use crate::types::{AdapterHandle, RequestId, TokenBitmask};

/// Stands for a token that is still on the shard.
const LAST_SAMPLED: i32 = -1;
/// The first after a crash comes from a prompt step, so it says nothing about decoding.
const SAMPLES_THAT_CLEAR: u32 = 3;

/// What the scheduler remembers of a row until its reply.
pub struct Row {
    pub request: RequestId,
    /// Without its drafts.
    pub end: usize,
    pub scores: usize,
    pub samples: bool,
    /// Whether it yields the output of a task other than generation.
    pub pools: bool,
    pub drafts: Vec<u32>,
    /// Whether Medusa heads propose the drafts of the next row.
    pub proposes: bool,
    /// If its request's state is saved after it.
    pub snapshot: Option<SnapshotPoint>,
}

impl Row {
    pub fn sampled_positions(&self) -> usize {
        usize::from(self.samples) + self.drafts.len()
    }
}

pub struct Sequence {
    id: RequestId,
    request: Request,
    block_size: usize,
    image_attention: ImageAttention,
    /// The prompt, then the sampled tokens whose replies have arrived.
    tokens: Vec<u32>,
    /// How many of the prompt's positions have had their scores reported.
    scored: usize,
    /// Kept until its token arrives, since preemption may repeat the row.
    pub mask: Option<TokenBitmask>,
    constrained: bool,
    in_pipeline: bool,
    /// How often the shards were lost during one of its rows, since it last proved sound.
    crashes: u32,
    samples_since_crash: u32,
    root_hash: Option<BlockHash>,
    block_hashes: Vec<BlockHash>,
    /// A recurrent model's output is never cached, since only prompts have snapshots.
    most_hashed_blocks: usize,
    prompt_lookup: PromptLookup,
    /// What Medusa heads expect after the last token.
    pub proposed: Vec<u32>,
    placement: Placement,
    blocks: BlockTable,
    pub state: Option<HeldState>,
}

/// With its blocks and its state, all that a sequence has on the shards. It can be rebuilt from the tokens.
#[derive(Default)]
struct Placement {
    first_step: u64,
    /// Then it has no rows until a reply says that its images are encoded.
    is_encoding: bool,
    /// Drafts count only once they are accepted.
    num_scheduled_tokens: usize,
    /// Whether a row in flight checks drafts or proposes them.
    has_drafts_in_flight: bool,
    samples_in_flight: usize,
}

impl Sequence {
    pub fn new(id: RequestId, mut request: Request, config: Config) -> Self {
        let root_hash = match config.prefix_caching {
            true => Some(blake3::derive_key("graft prefix cache salt", request.cache_salt.as_bytes())),
            false => request.group.map(|group| blake3::derive_key("graft group", &group.to_le_bytes())),
        };
        let regime = config.rope.of(request.prompt.len()).to_le_bytes();
        let mut sequence = Self {
            id,
            block_size: config.block_size.max(1),
            image_attention: config.images,
            tokens: request.prompt.clone(),
            scored: if request.prompt_logprobs { 0 } else { request.prompt.len() - 1 },
            constrained: request.first_mask.is_some(),
            in_pipeline: config.stages > 1,
            mask: request.first_mask.take(),
            root_hash: root_hash
                .filter(|_| config.can_share_prefixes())
                .map(|hash| blake3::keyed_hash(&hash, &regime)),
            crashes: 0,
            samples_since_crash: 0,
            block_hashes: Vec::new(),
            most_hashed_blocks: match config.is_recurrent() {
                true => request.prompt.len() / config.block_size,
                false => usize::MAX,
            },
            state: None,
            prompt_lookup: PromptLookup::default(),
            proposed: Vec::new(),
            placement: Placement::default(),
            blocks: BlockTable::new(config.cache_groups, config.block_size.max(1)),
            request,
        };
        sequence.extend_block_hashes(usize::MAX);
        sequence
    }

    pub fn adapter(&self) -> Option<AdapterHandle> {
        self.request.adapter.as_ref().map(|adapter| adapter.handle)
    }

    pub fn share(&self) -> &Share {
        &self.request.share
    }

    /// The first id that did not come with this one.
    pub fn end_of_group(&self) -> RequestId {
        self.request.group.unwrap_or(self.id + 1)
    }

    /// Those inputs of one call that are pooled take turns with other calls' as one.
    pub fn pooled_group(&self) -> Option<RequestId> {
        self.request.group.filter(|_| !self.request.generates())
    }

    pub fn prompt_length(&self) -> usize {
        self.request.prompt.len()
    }

    /// Whether a later prompt is likely to go on from this one. Those that are scored or pooled come
    /// with others of their kind, which share a beginning at most.
    pub fn may_be_continued(&self) -> bool {
        self.request.generates() && !self.request.prompt_logprobs
    }

    pub fn note_crash(&mut self) {
        (self.crashes, self.samples_since_crash) = (self.crashes + 1, 0);
    }

    pub fn is_suspect(&self) -> bool {
        self.crashes >= 2
    }

    pub fn num_scheduled_tokens(&self) -> usize {
        self.placement.num_scheduled_tokens
    }

    pub fn num_unscheduled_tokens(&self) -> usize {
        self.tokens.len() + self.placement.samples_in_flight - self.placement.num_scheduled_tokens
    }

    pub fn has_sample_in_flight(&self) -> bool {
        self.placement.samples_in_flight > 0
    }

    /// Whether a row that samples may be sent now.
    pub fn may_sample(&self) -> bool {
        let in_flight = self.placement.samples_in_flight;
        let needs_its_reply = self.constrained || self.in_pipeline || self.placement.has_drafts_in_flight;
        let lacks_mask = self.constrained && self.mask.is_none();
        let is_waiting = (needs_its_reply && in_flight > 0) || lacks_mask || self.is_encoding();
        self.request.generates() && !is_waiting && self.generated() + in_flight < self.request.max_new_tokens
    }

    pub fn may_run_last_token(&self) -> bool {
        !self.request.generates() || self.may_sample()
    }

    /// Whether it has more to compute than a decode row would.
    pub fn is_prefilling(&self) -> bool {
        self.num_unscheduled_tokens() > usize::from(self.request.generates())
    }

    pub fn is_decoding(&self) -> bool {
        self.generated() > 0 || self.has_sample_in_flight()
    }

    /// A constrained request has a mask for one position only, so it never drafts.
    pub fn drafts_worth_trying(&mut self, most_looked_up: usize) -> usize {
        let mut drafts = self.proposed.len();
        if drafts == 0 && most_looked_up > 0 && !self.constrained && self.generated() > 0 {
            self.prompt_lookup.follow(&self.tokens);
            drafts = most_looked_up.min(self.prompt_lookup.confidence());
        }
        drafts.min(self.request.max_new_tokens - self.generated() - 1)
    }

    /// The adapter that may propose drafts after its last row, if the output has room for any.
    pub fn proposer(&self) -> Option<AdapterHandle> {
        let has_room = self.generated() + self.placement.samples_in_flight + 1 < self.request.max_new_tokens;
        self.request.medusa.filter(|_| has_room && !self.constrained)
    }

    pub fn await_proposal(&mut self) {
        self.placement.has_drafts_in_flight = true;
    }

    /// False for a step that was sent before the sequence was last preempted.
    pub fn was_placed_by(&self, step_number: u64) -> bool {
        self.placement.first_step <= step_number
    }

    fn generated(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// How many blocks may come from the cache. Positions that must still yield logits may not.
    fn reusable_blocks(&self) -> usize {
        if !self.request.may_use_prefix_cache() {
            return 0;
        }
        let is_scored = self.scored + 1 == self.request.prompt.len();
        (if is_scored { self.tokens.len() - 1 } else { self.scored }) / self.block_size
    }

    /// The index and hash of the next block of its prompt that it will offer to others. While its
    /// images are encoded, that is worth the wait only to those who have the first of them too.
    pub fn next_prompt_block(&self) -> Option<(usize, BlockHash)> {
        let image = self.first_image_to_encode().filter(|_| self.is_encoding());
        let index = self.blocks.published().max(image.map_or(0, |span| span.start / self.block_size));
        let hash =
            self.block_hashes.get(index).filter(|_| index < self.request.prompt.len() / self.block_size)?;
        Some((index, *hash))
    }

    pub fn could_reuse(&self, (index, hash): &(usize, BlockHash)) -> bool {
        *index < self.reusable_blocks() && self.block_hashes.get(*index) == Some(hash)
    }

    pub fn block_hashes(&self) -> &[BlockHash] {
        &self.block_hashes
    }

    /// How many of another sequence's blocks it could reuse.
    pub fn blocks_shared_with(&self, hashes: &[BlockHash]) -> usize {
        // Each hash covers all blocks before it, so bisection finds the first that differs.
        let (mut shared, mut end) = (0, hashes.len());
        while shared < end {
            let middle = shared.midpoint(end);
            match self.could_reuse(&(middle, hashes[middle])) {
                true => shared = middle + 1,
                false => end = middle,
            }
        }
        shared
    }

    /// How many blocks the prefix cache has for it, up to one whose hash passes `may_end_at`.
    pub fn longest_hit(&mut self, pool: &BlockPool, may_end_at: impl Fn(&BlockHash) -> bool) -> usize {
        let reusable = self.reusable_blocks();
        self.extend_block_hashes(reusable);
        let may_end_at = |end, hash: &BlockHash| self.image_cut_at(end).is_none() && may_end_at(hash);
        self.blocks.longest_hit(pool, &self.block_hashes[..reusable.min(self.block_hashes.len())], may_end_at)
    }

    /// Takes blocks for the known tokens, the first `hit` of them from the prefix cache.
    pub fn take_blocks(&mut self, pool: &mut BlockPool, hit: usize, spare: usize) -> bool {
        let cached_tokens = self.blocks.allocate(pool, &self.block_hashes[..hit], self.tokens.len(), spare);
        self.placement.num_scheduled_tokens = cached_tokens.unwrap_or(0);
        cached_tokens.is_some()
    }

    /// Takes blocks for the next `tokens`, and returns how many of those have one.
    pub fn grow(&mut self, pool: &mut BlockPool, tokens: usize) -> usize {
        let scheduled = self.placement.num_scheduled_tokens;
        tokens.min(self.blocks.grow(pool, scheduled + tokens) - scheduled)
    }

    pub fn settle_blocks(&mut self, pool: &mut BlockPool, computed_tokens: usize) {
        self.extend_block_hashes(computed_tokens / self.block_size);
        self.blocks.settle(pool, &self.block_hashes, computed_tokens);
    }

    /// Rows in flight may still write to its blocks and its slot, but steps run in order, so they are
    /// done before the next holder's rows begin.
    pub fn release_cache(&mut self, pool: &mut BlockPool, states: Option<&mut StatePool>) {
        if let (Some(states), Some(state)) = (states, self.state.take()) {
            states.release(state.slot);
        }
        self.placement = Placement::default();
        self.blocks.release(pool);
    }

    fn extend_block_hashes(&mut self, blocks: usize) {
        let Some(root_hash) = self.root_hash else { return };
        let blocks = blocks.min(self.most_hashed_blocks);
        for tokens in self.tokens.chunks_exact(self.block_size).take(blocks).skip(self.block_hashes.len()) {
            let mut hasher = blake3::Hasher::new();
            hasher.update(self.block_hashes.last().unwrap_or(&root_hash).as_bytes());
            for token in tokens {
                hasher.update(&token.to_le_bytes());
            }
            // Blocks that end before the adapter starts are the base model's, and are shared with it.
            let end = (self.block_hashes.len() + 1) * self.block_size;
            if let Some(adapter) = self.request.adapter.as_ref().filter(|adapter| adapter.start < end) {
                hasher.update(&adapter.start.to_le_bytes()).update(adapter.digest.as_bytes());
            }
            // All images have the same tokens. Later blocks have this hash within theirs.
            let first_block = |span: &ImageSpan| match self.image_attention.cross_attention {
                true => 0,
                false => span.start as usize / self.block_size,
            };
            for span in self.request.images.iter().filter(|span| first_block(span) == self.block_hashes.len())
            {
                hasher.update(&span.start.to_le_bytes()).update(span.cache_key().as_bytes());
            }
            self.block_hashes.push(hasher.finalize());
        }
    }

    pub fn is_encoding(&self) -> bool {
        self.placement.is_encoding
    }

    pub fn finish_encoding(&mut self) {
        self.placement.is_encoding = false;
    }

    fn image_spans(&self) -> impl Iterator<Item = Range<usize>> {
        self.request.images.iter().map(ImageSpan::positions)
    }

    fn first_image_to_encode(&self) -> Option<Range<usize>> {
        let cached = if self.image_attention.cross_attention { 0 } else { self.num_scheduled_tokens() };
        self.image_spans().find(|span| span.end > cached)
    }

    /// Whether it would have images encoded if it were admitted now, judging by one block.
    pub fn would_encode(&self, pool: &BlockPool) -> bool {
        let Some(last) = self.image_spans().last() else { return false };
        let hash = self.block_hashes.get((last.end - 1) / self.block_size);
        self.image_attention.cross_attention || !hash.is_some_and(|&hash| pool.has(&(0, hash)))
    }

    /// The image that must be in one row, if a row that started or ended at `position` would cut one.
    pub fn image_cut_at(&self, position: usize) -> Option<Range<usize>> {
        let is_cut = |span: &Range<usize>| span.start < position && position < span.end;
        self.image_spans().find(is_cut).filter(|_| self.image_attention.bidirectional)
    }

    /// Shortens its next row, so that no such image is cut.
    pub fn cut_before_image(&self, length: usize) -> usize {
        let start = self.num_scheduled_tokens();
        self.image_cut_at(start + length).map_or(length, |span| span.start - start)
    }

    /// The length of such an image, if its next row starts with one.
    pub fn whole_image_ahead(&self) -> Option<usize> {
        let image = self.image_cut_at(self.num_scheduled_tokens() + 1);
        image.filter(|_| !self.is_encoding()).map(|span| span.len())
    }

    pub fn introduce(&mut self, step: &mut Step) {
        self.placement.first_step = step.number;
        self.placement.is_encoding = self.first_image_to_encode().is_some();
        step.added_requests.push(NewRequest {
            state_slot: self.state.map_or(0, |state| state.slot),
            id: self.id,
            task: self.request.task.into(),
            adapter: self.adapter().unwrap_or(0),
            adapter_start: self.request.adapter.as_ref().map_or(0, |adapter| adapter.start as u32),
            sampling: Some(self.request.sampling.clone()),
            prompt_length: self.request.prompt.len() as u32,
            cached_tokens: self.tokens[..self.placement.num_scheduled_tokens].to_vec(),
            second_segment: self.request.second_segment as u32,
            instruction_length: self.request.instruction_length as u32,
            images: self.request.images.clone(),
            ..NewRequest::default()
        });
    }

    /// Appends a row with the next `length` tokens.
    pub fn write_row(&mut self, step: &mut Step, length: usize) -> Row {
        let samples = self.request.generates() && length == self.num_unscheduled_tokens();
        self.write(step, length, samples, Vec::new())
    }

    pub fn write_decode_row(&mut self, step: &mut Step, count: usize) -> Row {
        let mut drafts = std::mem::take(&mut self.proposed);
        if drafts.is_empty() {
            drafts = self.prompt_lookup.propose(&self.tokens, count);
        }
        drafts.truncate(count);
        self.write(step, 1, true, drafts)
    }

    fn write(&mut self, step: &mut Step, length: usize, samples: bool, drafts: Vec<u32>) -> Row {
        let placement = &mut self.placement;
        let start = placement.num_scheduled_tokens;
        let end = start + length;
        let scored_positions = start.max(self.scored)..end.min(self.request.prompt.len() - 1);
        let new_blocks = self.blocks.send_up_to(end + drafts.len());

        if samples && let Some(mask) = &self.mask {
            step.masks.push(TokenMask { row: step.requests.len() as u32, allowed: mask.clone() });
        }
        step.requests.push(self.id);
        step.starts.push(start as u32);
        step.lengths.push((length + drafts.len()) as u32);
        step.draft_counts.push(drafts.len() as u32);
        step.new_block_counts.push(new_blocks.len() as u32);
        step.samples.push(samples);
        step.prompt_logprob_counts.push(scored_positions.len() as u32);
        step.tokens.extend((start..end).map(|at| self.tokens.get(at).map_or(LAST_SAMPLED, |&id| id as i32)));
        step.tokens.extend(drafts.iter().map(|&id| id as i32));
        step.new_blocks.extend(new_blocks);
        step.prompt_logprob_targets.extend(scored_positions.clone().map(|at| self.tokens[at + 1]));

        placement.num_scheduled_tokens = end;
        placement.samples_in_flight += usize::from(samples);
        placement.has_drafts_in_flight = !drafts.is_empty();
        let pools = !self.request.generates() && end == self.request.prompt.len();
        Row {
            request: self.id,
            end,
            scores: scored_positions.len(),
            samples,
            pools,
            drafts,
            proposes: false,
            snapshot: None,
        }
    }

    pub fn accept_prompt_logprobs(&mut self, scores: Vec<TokenLogprobs>) -> Event {
        self.scored += scores.len();
        Event::PromptLogprobs(scores)
    }

    /// Takes a row's samples for as long as its drafts had matched the ones before.
    pub fn accept_tokens(&mut self, sampled: Vec<TokenLogprobs>, drafts: &[u32]) -> Vec<Event> {
        let mut events = Vec::new();
        for (index, token) in sampled.into_iter().enumerate() {
            let matches_draft = drafts.get(index) == Some(&token.id);
            self.tokens.push(token.id);
            let is_end_token = self.request.end_tokens.contains(&token.id);
            let at_limit = self.generated() >= self.request.max_new_tokens;
            events.push(Event::Token {
                token: TokenLogprobs { skipped: index > 0, ..token },
                is_end_token,
                at_limit,
            });
            if is_end_token || !matches_draft {
                break;
            }
        }
        if let Some(accepted) = events.len().checked_sub(1) {
            self.placement.num_scheduled_tokens += accepted;
            self.placement.samples_in_flight -= 1;
            self.placement.has_drafts_in_flight &= self.placement.samples_in_flight > 0;
            self.mask = None;
            self.samples_since_crash += 1;
            if self.samples_since_crash == SAMPLES_THAT_CLEAR {
                self.crashes = 0;
            }
        }
        events
    }
}
