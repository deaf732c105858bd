//! What `/metrics` answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use metrics::{counter, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use serde::Serialize;

use super::gateway::Gateway;
use super::labels::label_value;
use super::{catalog, set_adapter_tier};
use crate::telemetry::logs::LostLines;
use crate::types::options::Options;
use crate::types::proto::{Plan, ShardState};
use crate::types::stats::{Load, TierUse};

/// Samples pile up until they are folded into their buckets.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Metrics {
    recorded: PrometheusHandle,
    gateway: Gateway,
    lost_lines: LostLines,
}

/// The server's state at a scrape.
pub struct Snapshot {
    pub is_ready: bool,
    pub load: Load,
    /// On the device, and on the host.
    pub tiers: [TierUse; 2],
    pub waiting_for_adapter: usize,
    /// Only those that anyone may see.
    pub resident_ids: BTreeSet<String>,
    pub awaited_ids: BTreeSet<String>,
}

#[derive(Serialize)]
pub struct Family {
    r#type: String,
    data: Vec<Sample>,
}

#[derive(Serialize)]
struct Sample {
    key: String,
    value: f64,
}

impl Metrics {
    pub fn install(
        options: &Options,
        state: &ShardState,
        plan: &Plan,
        lost_lines: LostLines,
    ) -> anyhow::Result<Self> {
        let recorded =
            catalog::with_buckets(PrometheusBuilder::new(), &options.limits)?.install_recorder()?;
        let upkeep = recorded.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_PERIOD).await;
                upkeep.run_upkeep();
            }
        });
        catalog::describe();
        state.heads.iter().for_each(|head| catalog::start_at_zero(head.task()));
        let gateway = Gateway {
            kv_blocks: plan.kv_blocks as usize,
            block_size: state.block_size as usize,
            state_slots: plan.state_slots as usize,
            max_adapters: options.adapters.max_active_adapters,
        };
        gauge!("graft_kv_capacity_tokens").set((gateway.kv_blocks * gateway.block_size) as f64);
        gauge!("graft_state_capacity_slots").set(plan.state_slots);
        let (model, kernels) = (label_value(&options.model_id), plan.kernels.clone());
        gauge!("graft_info", "version" => env!("CARGO_PKG_VERSION"), "model" => model, "kernels" => kernels)
            .set(1);
        Ok(Self { recorded, gateway, lost_lines })
    }

    /// The text has thousands of lines and gateways ask many times a second, so another thread writes it.
    pub async fn scrape(&self, now: Snapshot) -> Result<String, tokio::task::JoinError> {
        now.set_gauges();
        let Self { recorded, gateway, lost_lines } = self.clone();
        counter!("graft_dropped_log_lines_total").absolute(lost_lines.count());
        tokio::task::spawn_blocking(move || recorded.render() + &gateway.render(&now)).await
    }
}

impl Snapshot {
    pub(super) fn queue_length(&self) -> usize {
        self.load.waiting + self.waiting_for_adapter
    }

    fn set_gauges(&self) {
        let Load { running, kv_cache_tokens, state_slots_in_use, snapshots, totals, .. } = self.load;
        gauge!("graft_ready").set(u8::from(self.is_ready));
        gauge!("lorax_queue_length").set(self.queue_length() as f64);
        gauge!("lorax_batch_current_size").set(running as f64);
        gauge!("lorax_batch_current_max_tokens").set(kv_cache_tokens as f64);
        gauge!("graft_state_slots", "holder" => "sequence").set(state_slots_in_use as f64);
        gauge!("graft_state_slots", "holder" => "snapshot").set(snapshots as f64);
        gauge!("graft_requests_waiting_for_adapter").set(self.waiting_for_adapter as f64);
        counter!("graft_preemptions").absolute(totals.preemptions);
        counter!("graft_prefix_cache_lookup_tokens_total").absolute(totals.cache_lookup_tokens);
        counter!("graft_prefix_cache_hit_tokens").absolute(totals.cache_hit_tokens);
        counter!("graft_state_snapshots_saved_total").absolute(totals.saved_snapshots);
        counter!("graft_state_snapshots_restored_total").absolute(totals.restored_snapshots);
        counter!("graft_draft_tokens").absolute(totals.draft_tokens);
        counter!("graft_accepted_draft_tokens").absolute(totals.accepted_draft_tokens);
        for (name, tier) in std::iter::zip(["device", "host"], self.tiers) {
            set_adapter_tier(name, tier);
        }
    }
}

/// A scrape's text in the shape of LoRAX's JSON.
pub fn families(text: &str) -> BTreeMap<String, Family> {
    let family = |block: &str| {
        let (heading, lines) = block.split_once('\n')?;
        let (name, kind) = heading.split_once(' ')?;
        let sample = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let key = match series.strip_prefix(name)? {
                bare @ ("" | "_sum" | "_count") => bare.trim_start_matches('_'),
                _ => series,
            };
            Some(Sample { key: key.into(), value: value.parse().ok()? })
        };
        Some((name.into(), Family { r#type: kind.into(), data: lines.lines().filter_map(sample).collect() }))
    };
    text.split("# TYPE ").skip(1).filter_map(family).collect()
}
