//! What a tenant may use, and how much of it.

use std::num::{NonZeroU32, NonZeroUsize};

pub struct Tenant {
    /// Ids and names. One that ends in `*` stands for all that begin like it.
    pub adapters: Vec<String>,
    pub tokens_per_minute: Option<NonZeroU32>,
    pub max_concurrent_requests: Option<NonZeroUsize>,
    pub weight: f64,
}

impl Tenant {
    pub fn may_use(&self, adapter: &str) -> bool {
        // Such a path begins inside a folder, and may end anywhere.
        let climbs = adapter.split('/').any(|part| part == "..");
        self.adapters.iter().any(|allowed| match allowed.strip_suffix('*') {
            Some(start) => start.is_empty() || (adapter.starts_with(start) && !climbs),
            None => allowed == adapter,
        })
    }
}
