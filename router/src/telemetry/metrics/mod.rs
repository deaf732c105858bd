//! Prometheus metrics. These functions count events; what is a state is read at each scrape.

mod catalog;
mod gateway;
mod labels;
mod scrape;

use std::time::Duration;

use metrics::{counter, gauge, histogram};

pub use self::labels::PerAdapter;
pub use self::scrape::{Metrics, Snapshot, families};
use crate::types::proto::{CacheUse, NewRequest, Step, Task};
use crate::types::stats::TierUse;
use crate::types::stats::Timings;

#[derive(Clone, Copy)]
pub struct StepShape {
    method: &'static str,
    rows: usize,
    admitted: usize,
}

impl StepShape {
    pub fn of(step: &Step) -> Self {
        let (rows, admitted) = (step.requests.len(), step.added_requests.len());
        let drafts = step.draft_counts.iter().sum::<u32>() as usize;
        // LoRAX's methods. A step that mixes tasks counts as a prefill.
        let mut tasks = step.added_requests.iter().map(NewRequest::task);
        let only_task = tasks.next().filter(|&first| admitted == rows && tasks.all(|task| task == first));
        let method = match only_task.unwrap_or(Task::Generate) {
            Task::Generate if admitted == 0 && step.tokens.len() == rows + drafts => "decode",
            Task::Generate => "prefill",
            Task::Embed | Task::EmbedTokens => "embed",
            Task::Classify | Task::ClassifyTokens => "classify",
        };
        Self { method, rows, admitted }
    }
}

pub fn observe_step(shape: StepShape, duration: Duration, succeeded: bool) {
    if shape.rows == 0 {
        return;
    }
    let labels = [("method", shape.method)];
    counter!("lorax_batch_inference_count", &labels).increment(1);
    let outcome = if succeeded { "lorax_batch_inference_success" } else { "lorax_batch_inference_failure" };
    counter!(outcome, &labels).increment(1);
    histogram!("lorax_batch_inference_duration", &labels).record(duration);
    if shape.admitted > 0 {
        histogram!("lorax_batch_next_size").record(shape.admitted as f64);
    }
}

pub fn observe_encoding(seconds: f32) {
    if seconds > 0.0 {
        histogram!("graft_image_encoding_seconds").record(seconds);
    }
}

pub fn count_images(count: usize) {
    counter!("graft_images_total").increment(count as u64);
}

pub fn count_restart() {
    counter!("graft_shard_restarts").increment(1);
}

pub(super) fn count_request() {
    counter!("lorax_request_count").increment(1);
}

pub(super) fn count_success() {
    counter!("lorax_request_success").increment(1);
}

pub(super) fn count_failure(cause: &'static str) {
    counter!("lorax_request_failure", "err" => cause).increment(1);
}

pub fn observe_timings(timings: &Timings) {
    histogram!("lorax_request_duration").record(timings.total());
    histogram!("lorax_request_validation_duration").record(timings.validation);
    histogram!("lorax_request_queue_duration").record(timings.queue);
    histogram!("lorax_request_inference_duration").record(timings.inference);
}

pub struct SequenceCounts {
    pub prompt_tokens: usize,
    pub max_new_tokens: usize,
    pub generated_tokens: usize,
    pub skipped_tokens: usize,
}

pub fn observe_sequence(counts: SequenceCounts, inference: Duration) {
    histogram!("lorax_request_input_length").record(counts.prompt_tokens as f64);
    histogram!("lorax_request_max_new_tokens").record(counts.max_new_tokens as f64);
    histogram!("lorax_request_generated_tokens").record(counts.generated_tokens as f64);
    histogram!("lorax_request_skipped_tokens").record(counts.skipped_tokens as f64);
    let time_per_token = inference / counts.generated_tokens.max(1) as u32;
    histogram!("lorax_request_mean_time_per_token_duration").record(time_per_token);
}

pub fn observe_inputs(lengths: impl ExactSizeIterator<Item = usize>) {
    histogram!("lorax_request_input_count").record(lengths.len() as f64);
    for length in lengths {
        histogram!("lorax_request_input_length").record(length as f64);
    }
}

pub fn observe_entities(count: usize) {
    histogram!("lorax_request_classify_output_count").record(count as f64);
}

pub(super) fn count_prompt_tokens(count: usize) {
    counter!("graft_prompt_tokens_total").increment(count as u64);
}

pub fn count_generated_token() {
    counter!("graft_generated_tokens_total").increment(1);
}

pub(super) fn observe_first_token(waited: Duration) {
    histogram!("graft_first_token_seconds").record(waited);
}

pub fn observe_token_gap(gap: Duration) {
    histogram!("graft_token_gap_seconds").record(gap);
}

pub fn observe_adapter_wait(waited: Duration) {
    histogram!("graft_adapter_wait_seconds").record(waited);
}

pub fn count_adapter_lookup(found: &'static str) {
    counter!("graft_adapter_lookups_total", "found" => found).increment(1);
}

pub fn observe_adapter_load(took: Duration, succeeded: bool) {
    counter!("graft_adapter_loads_total", "outcome" => if succeeded { "ok" } else { "failed" }).increment(1);
    if succeeded {
        histogram!("graft_adapter_load_seconds").record(took);
    }
}

pub fn count_adapter_fallback() {
    counter!("graft_adapter_fallbacks_total").increment(1);
}

pub fn count_adapter_eviction(tier: &'static str) {
    counter!("graft_adapter_evictions_total", "tier" => tier).increment(1);
}

pub fn set_disk_tier(disk: CacheUse) {
    set_adapter_tier("disk", disk.into());
}

fn set_adapter_tier(tier: &'static str, TierUse { adapters, bytes, max_bytes }: TierUse) {
    gauge!("graft_adapters", "tier" => tier).set(adapters as f64);
    gauge!("graft_adapter_bytes", "tier" => tier).set(bytes as f64);
    gauge!("graft_adapter_capacity_bytes", "tier" => tier).set(max_bytes as f64);
}

pub(super) fn count_by_caller(
    caller: &str,
    outcome: &'static str,
    [prompt_tokens, generated_tokens]: [usize; 2],
) {
    counter!("graft_per_caller_requests_total", "caller" => caller.to_owned(), "outcome" => outcome)
        .increment(1);
    let labels = [("caller", caller.to_owned())];
    counter!("graft_per_caller_prompt_tokens_total", &labels).increment(prompt_tokens as u64);
    counter!("graft_per_caller_generated_tokens_total", &labels).increment(generated_tokens as u64);
}

pub(super) fn observe_by_adapter(
    adapter: String,
    outcome: &'static str,
    [prompt_tokens, generated_tokens]: [usize; 2],
    [first_token, queue, decode]: [Option<Duration>; 3],
) {
    let labels = [("adapter", adapter.clone())];
    counter!("graft_per_adapter_requests_total", "adapter" => adapter, "outcome" => outcome).increment(1);
    counter!("graft_per_adapter_prompt_tokens_total", &labels).increment(prompt_tokens as u64);
    counter!("graft_per_adapter_generated_tokens_total", &labels).increment(generated_tokens as u64);
    let times = [
        ("graft_per_adapter_first_token_seconds", first_token),
        ("graft_per_adapter_queue_seconds", queue),
        ("graft_per_adapter_decode_seconds", decode),
    ];
    for (name, time) in times {
        time.into_iter().for_each(|time| histogram!(name, &labels).record(time));
    }
}

pub(super) fn count_exported_spans(count: usize, succeeded: bool) {
    let outcome = if succeeded { "ok" } else { "failed" };
    counter!("graft_exported_spans_total", "outcome" => outcome).increment(count as u64);
}

pub(super) fn count_lost_record() {
    counter!("graft_request_logger_lost_records_total").increment(1);
}
