//! Figures that the scheduler and the requests keep, and that telemetry reports.

use std::time::Duration;

use serde::Serialize;
use utoipa::ToSchema;

use super::proto::CacheUse;

#[derive(Clone, Copy, Default)]
pub struct Timings {
    pub validation: Duration,
    /// Waiting for the adapter, and then for a step.
    pub queue: Duration,
    pub inference: Duration,
    /// From the request's arrival.
    pub first_result: Duration,
}

impl Timings {
    pub fn total(&self) -> Duration {
        self.validation + self.queue + self.inference
    }
}

/// The scheduler's figures after its last step.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub kv_cache_tokens: usize,
    pub state_slots_in_use: usize,
    pub snapshots: usize,
    pub totals: Totals,
    pub is_paused: bool,
}

/// Since the start.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub preemptions: u64,
    pub cache_lookup_tokens: u64,
    pub cache_hit_tokens: u64,
    pub saved_snapshots: u64,
    pub restored_snapshots: u64,
    pub draft_tokens: u64,
    pub accepted_draft_tokens: u64,
}

/// How full one tier of adapters is. Memory is for one shard.
#[derive(Clone, Copy, Serialize, ToSchema)]
pub struct TierUse {
    pub adapters: u64,
    pub bytes: u64,
    pub max_bytes: u64,
}

impl From<CacheUse> for TierUse {
    fn from(CacheUse { adapters, bytes, max_bytes }: CacheUse) -> Self {
        Self { adapters, bytes, max_bytes }
    }
}
