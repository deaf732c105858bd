//! The gauges by which a Kubernetes inference gateway picks a replica, under the names that it reads by
//! default. They bypass the recorder, which would keep a series for every list of adapters there ever was.

use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

use super::Snapshot;
use super::labels::{MAX_ID_BYTES, label_value};

#[derive(Clone, Copy)]
pub struct Gateway {
    pub kv_blocks: usize,
    pub block_size: usize,
    pub state_slots: usize,
    pub max_adapters: usize,
}

impl Gateway {
    pub fn render(self, now: &Snapshot) -> String {
        let Self { kv_blocks, block_size, state_slots, max_adapters } = self;
        let kv_share = now.load.kv_cache_tokens as f64 / (kv_blocks * block_size).max(1) as f64;
        // A recurrent model may run out of slots long before blocks.
        let kv_share = kv_share.max(now.load.state_slots_in_use as f64 / state_slots.max(1) as f64);
        let (running, waiting) = (list(&now.resident_ids), list(&now.awaited_ids));
        let adapters = format!(
            r#"{{max_lora="{max_adapters}",running_lora_adapters="{running}",waiting_lora_adapters="{waiting}"}}"#
        );
        let pool = format!(r#"{{block_size="{block_size}",num_gpu_blocks="{kv_blocks}"}}"#);
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let gauges = [
            ("num_requests_waiting", "As lorax_queue_length", "", now.queue_length() as f64),
            ("num_requests_running", "As lorax_batch_current_size", "", now.load.running as f64),
            ("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1", "", kv_share),
            ("gpu_cache_usage_perc", "Older gateways' name for vllm:kv_cache_usage_perc", "", kv_share),
            ("cache_config_info", "The KV cache's blocks", &pool, 1.0),
            ("lora_requests_info", "Adapters on the device and awaited, at this Unix time", &adapters, time),
        ];
        let write = |(name, meaning, labels, value)| {
            format!("# HELP vllm:{name} {meaning}\n# TYPE vllm:{name} gauge\nvllm:{name}{labels} {value}\n\n")
        };
        gauges.map(write).concat()
    }
}

/// The gateway splits it at the commas, and trims nothing.
fn list(ids: &BTreeSet<String>) -> String {
    let short = ids.iter().filter(|id| id.len() <= MAX_ID_BYTES);
    short.map(|id| label_value(id)).collect::<Vec<_>>().join(",")
}
