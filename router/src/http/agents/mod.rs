//! The APIs whose reply is a list of blocks: OpenAI's Responses and Anthropic's Messages.

pub(super) mod anthropic;
mod blocks;
mod history;
pub(super) mod responses;
