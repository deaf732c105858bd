//! The routes of vLLM that trainers call.

pub(super) mod generate;
pub(super) mod pause;
pub(super) mod server_info;
