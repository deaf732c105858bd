//! One request's progress: the tokens that are known, and how many have been sent to be computed.

use super::blocks::{BlockId, BlockKey, BlockPool};
use super::request::{AdapterHandle, Event, Mask, Request, RequestId, ScoredToken};
use crate::proto::{NewRequest, Step, TokenMask};

/// Stands for a token that is still on the shard.
const LAST_SAMPLED: i32 = -1;

/// What the scheduler remembers of a row until its reply.
pub struct Row {
    pub request: RequestId,
    pub end: usize,
    pub scores: usize,
    pub samples: bool,
}

pub struct Sequence {
    id: RequestId,
    request: Request,
    block_tokens: usize,
    /// The prompt, then the sampled tokens whose replies have arrived.
    tokens: Vec<u32>,
    /// How many of the prompt's positions have had their scores reported.
    scored: usize,
    /// Kept until its token arrives, since preemption may repeat the row.
    pub mask: Option<Mask>,
    constrained: bool,
    /// How often the shards were lost during one of its rows, since its last token.
    pub crashes: u32,
    root_key: BlockKey,
    keys: Vec<BlockKey>,
    placement: Placement,
}

/// All that a sequence has on the shards. It can be rebuilt from the tokens.
#[derive(Default)]
struct Placement {
    first_step: u64,
    sent_tokens: usize,
    samples_in_flight: usize,
    blocks: Vec<BlockId>,
    sent_blocks: usize,
    published_blocks: usize,
}

impl Sequence {
    pub fn new(id: RequestId, mut request: Request, block_tokens: usize) -> Self {
        Self {
            id,
            block_tokens,
            tokens: request.prompt.clone(),
            scored: if request.score_prompt { 0 } else { request.prompt.len() - 1 },
            constrained: request.first_mask.is_some(),
            mask: request.first_mask.take(),
            root_key: blake3::derive_key("graft prefix cache salt", request.cache_salt.as_bytes()).into(),
            crashes: 0,
            keys: Vec::new(),
            placement: Placement::default(),
            request,
        }
    }

    pub fn adapter(&self) -> Option<AdapterHandle> {
        self.request.adapter.as_ref().map(|adapter| adapter.handle)
    }

    pub fn is_suspect(&self) -> bool {
        self.crashes >= 2
    }

    pub fn sent_tokens(&self) -> usize {
        self.placement.sent_tokens
    }

    pub fn unsent_tokens(&self) -> usize {
        self.tokens.len() + self.placement.samples_in_flight - self.placement.sent_tokens
    }

    pub fn has_sample_in_flight(&self) -> bool {
        self.placement.samples_in_flight > 0
    }

    /// Whether a row that samples may be sent now.
    pub fn may_sample(&self) -> bool {
        let in_flight = self.placement.samples_in_flight;
        let has_its_mask = !self.constrained || (in_flight == 0 && self.mask.is_some());
        has_its_mask && self.generated() + in_flight < self.request.max_new_tokens
    }

    /// False for a step that was sent before the sequence was last preempted.
    pub fn was_placed_by(&self, step_number: u64) -> bool {
        self.placement.first_step <= step_number
    }

    fn generated(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// Takes blocks for the known tokens, from the prefix cache where it has them.
    pub fn take_blocks(&mut self, pool: &mut BlockPool, spare: usize) -> bool {
        // Positions that must still yield logits have to be computed.
        let is_scored = self.scored + 1 == self.request.prompt.len();
        let reusable = if is_scored { self.tokens.len() - 1 } else { self.scored } / self.block_tokens;
        self.extend_keys(reusable);
        let count = self.tokens.len().div_ceil(self.block_tokens);
        let Some((blocks, found)) = pool.take_table(&self.keys[..reusable], count, spare) else {
            return false;
        };
        self.placement.blocks = blocks;
        self.placement.published_blocks = found;
        self.placement.sent_tokens = found * self.block_tokens;
        true
    }

    /// Makes sure that the next token has a block.
    pub fn grow(&mut self, pool: &mut BlockPool) -> bool {
        let Placement { blocks, sent_tokens, .. } = &mut self.placement;
        *sent_tokens < blocks.len() * self.block_tokens || pool.take().map(|id| blocks.push(id)).is_some()
    }

    pub fn publish_blocks(&mut self, pool: &mut BlockPool, computed_tokens: usize) {
        let full = computed_tokens / self.block_tokens;
        self.extend_keys(full);
        for index in self.placement.published_blocks..full {
            pool.publish(self.placement.blocks[index], self.keys[index]);
        }
        self.placement.published_blocks = full;
    }

    /// Rows in flight may still write to these blocks, but steps run in order, so they are done
    /// before the next holder's rows begin.
    pub fn release_blocks(&mut self, pool: &mut BlockPool) {
        pool.release(&std::mem::take(&mut self.placement).blocks);
    }

    fn extend_keys(&mut self, blocks: usize) {
        for tokens in self.tokens.chunks_exact(self.block_tokens).take(blocks).skip(self.keys.len()) {
            let mut hasher = blake3::Hasher::new();
            hasher.update(self.keys.last().unwrap_or(&self.root_key).as_bytes());
            for token in tokens {
                hasher.update(&token.to_le_bytes());
            }
            // Blocks that end before the adapter starts are the base model's, and are shared with it.
            let end = (self.keys.len() + 1) * self.block_tokens;
            if let Some(adapter) = self.request.adapter.as_ref().filter(|adapter| adapter.start < end) {
                hasher.update(&adapter.start.to_le_bytes()).update(adapter.digest.as_bytes());
            }
            self.keys.push(hasher.finalize());
        }
    }

    pub fn introduce(&mut self, step: &mut Step) {
        self.placement.first_step = step.number;
        step.added_requests.push(NewRequest {
            id: self.id,
            adapter: self.adapter().unwrap_or(0),
            adapter_start: self.request.adapter.as_ref().map_or(0, |adapter| adapter.start as u32),
            sampling: Some(self.request.sampling.clone()),
            prompt_length: self.request.prompt.len() as u32,
            cached_tokens: self.tokens[..self.placement.sent_tokens].to_vec(),
        });
    }

    /// Appends a row with the next `length` tokens.
    pub fn write_row(&mut self, step: &mut Step, length: usize, samples: bool) -> Row {
        let placement = &mut self.placement;
        let start = placement.sent_tokens;
        let end = start + length;
        let scored_positions = start.max(self.scored)..end.min(self.request.prompt.len() - 1);
        let blocks = end.div_ceil(self.block_tokens).min(placement.blocks.len());
        let new_blocks = &placement.blocks[placement.sent_blocks..blocks];

        if samples && let Some(mask) = &self.mask {
            step.masks.push(TokenMask { row: step.requests.len() as u32, allowed: mask.clone() });
        }
        step.requests.push(self.id);
        step.starts.push(start as u32);
        step.lengths.push(length as u32);
        step.new_block_counts.push(new_blocks.len() as u32);
        step.samples.push(samples);
        step.score_counts.push(scored_positions.len() as u32);
        step.tokens.extend((start..end).map(|at| self.tokens.get(at).map_or(LAST_SAMPLED, |&id| id as i32)));
        step.new_blocks.extend(new_blocks);
        step.score_targets.extend(scored_positions.clone().map(|at| self.tokens[at + 1]));

        placement.sent_tokens = end;
        placement.sent_blocks = blocks;
        placement.samples_in_flight += usize::from(samples);
        Row { request: self.id, end, scores: scored_positions.len(), samples }
    }

    pub fn accept_scores(&mut self, scores: Vec<ScoredToken>) -> Event {
        self.scored += scores.len();
        Event::PromptScores(scores)
    }

    pub fn accept_token(&mut self, token: ScoredToken) -> Event {
        self.tokens.push(token.id);
        self.placement.samples_in_flight -= 1;
        (self.mask, self.crashes) = (None, 0);
        Event::Token {
            is_end_token: self.request.end_tokens.contains(&token.id),
            at_limit: self.generated() >= self.request.max_new_tokens,
            token,
        }
    }
}
