//! What goes into the scheduler, and what comes out.

use super::Share;
use crate::types::proto::{ImageSpan, Sampling, Task};
use crate::types::{AdapterHandle, RequestId, TokenBitmask};

#[derive(Clone, Debug)]
pub struct InstalledAdapter {
    pub handle: AdapterHandle,
    pub digest: String,
    /// Tokens before this position use the base model.
    pub start: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub task: Task,
    /// Never empty. With `max_new_tokens`, it must fit in the pool.
    pub prompt: Vec<u32>,
    /// In the order of their positions. One that no chunk may cut must fit in a step.
    pub images: Vec<ImageSpan>,
    pub adapter: Option<InstalledAdapter>,
    /// Requests share cached blocks only if their salts are equal.
    pub cache_salt: String,
    pub share: Share,
    /// For requests that came as one: the id after their last. They share blocks even if the prefix
    /// cache is off, and an encoder gives them one turn together.
    pub group: Option<RequestId>,
    pub sampling: Sampling,
    pub max_new_tokens: usize,
    pub end_tokens: Vec<u32>,
    pub prompt_logprobs: bool,
    /// A request that starts with a mask waits for a new one after each token.
    pub first_mask: Option<TokenBitmask>,
    /// The adapter whose Medusa heads propose its draft tokens.
    pub medusa: Option<AdapterHandle>,
    /// The rest is for tasks other than generation. The protocol documents it.
    pub reads_last_token_only: bool,
    pub second_segment: usize,
    pub instruction_length: usize,
}

impl Request {
    /// Otherwise the shard gathers the states of all chunks, and the prompt's last row yields the output.
    pub fn generates(&self) -> bool {
        self.task == Task::Generate
    }

    /// A hit skips the states of its tokens, which some tasks need.
    pub fn may_use_prefix_cache(&self) -> bool {
        self.generates() || self.reads_last_token_only
    }
}

/// A token that was sampled, or a prompt's token that was scored.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub id: u32,
    pub logprob: f32,
    /// Ids and log-probabilities, likeliest first.
    pub top_logprobs: Vec<(u32, f32)>,
    /// Whether a right draft spared it a step of its own.
    pub skipped: bool,
    /// For a prompt's token: how many are at least as likely.
    pub rank: Option<u32>,
}

#[derive(Debug)]
pub enum Event {
    /// The next of the prompt's tokens. Its first token has no score.
    PromptLogprobs(Vec<TokenLogprobs>),
    Token {
        token: TokenLogprobs,
        is_end_token: bool,
        at_limit: bool,
    },
    /// The result of any task but generation.
    Pooled(Vec<f32>),
    Failed(String),
    /// No token mask could be made, which is no fault of the model's.
    GrammarFailed(String),
    /// The operator ended it.
    Aborted,
}

impl Event {
    pub fn is_last(&self) -> bool {
        match self {
            Self::PromptLogprobs(_) => false,
            Self::Token { is_end_token, at_limit, .. } => *is_end_token || *at_limit,
            Self::Pooled(_) | Self::Failed(_) | Self::GrammarFailed(_) | Self::Aborted => true,
        }
    }
}
