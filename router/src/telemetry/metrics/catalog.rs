//! Every metric with its meaning and its buckets. LoRAX's keep their names, so that its dashboards work.

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, histogram};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder};

use crate::types::options::Limits;
use crate::types::proto::Task;

const COUNTERS: &[(&str, &str)] = &[
    ("lorax_request_count", "Requests for the model"),
    ("lorax_request_success", "Requests that got their whole result"),
    ("lorax_request_failure", "Requests that were refused, failed or were dropped by their caller"),
    ("lorax_batch_inference_count", "Steps"),
    ("lorax_batch_inference_success", "Steps in which no row failed"),
    ("lorax_batch_inference_failure", "Steps in which a row failed"),
    ("graft_prompt_tokens_total", "Tokens in accepted prompts"),
    ("graft_generated_tokens_total", "Tokens generated"),
    ("graft_images_total", "Images that were read and passed their checks"),
    ("graft_prefix_cache_lookup_tokens_total", "Tokens that sequences had when they joined a step"),
    ("graft_prefix_cache_hit_tokens", "Tokens that came from the prefix cache"),
    ("graft_preemptions", "Sequences that gave up their KV blocks, to be computed again"),
    ("graft_state_snapshots_saved_total", "Snapshots of recurrent state that were saved"),
    ("graft_state_snapshots_restored_total", "Sequences that started from a snapshot"),
    ("graft_draft_tokens", "Draft tokens that speculative decoding proposed"),
    ("graft_accepted_draft_tokens", "Draft tokens that were accepted"),
    ("graft_shard_restarts", "Restarts of the shards"),
    ("graft_adapter_lookups_total", "Uses of an adapter, by where in memory it was found"),
    ("graft_adapter_loads_total", "Readings of an adapter from disk by the shards"),
    ("graft_adapter_fallbacks_total", "Uses of a name's last good version, since its newest does not load"),
    ("graft_adapter_evictions_total", "Adapters that left a tier"),
    ("graft_per_adapter_requests_total", "Requests that ended"),
    ("graft_per_adapter_prompt_tokens_total", "Prompt tokens of requests that ended"),
    ("graft_per_adapter_generated_tokens_total", "Generated tokens of requests that ended"),
    ("graft_per_caller_requests_total", "Requests that ended, by tenant or key"),
    ("graft_per_caller_prompt_tokens_total", "Prompt tokens of requests that ended, by tenant or key"),
    ("graft_per_caller_generated_tokens_total", "Generated tokens of requests that ended, by tenant or key"),
    ("graft_exported_spans_total", "Spans that the router sent to the collector"),
    ("graft_request_logger_lost_records_total", "Records that REQUEST_LOGGER_URL did not take"),
    ("graft_dropped_log_lines_total", "Log lines lost because standard error could not be written"),
];

const GAUGES: &[(&str, &str)] = &[
    ("lorax_queue_length", "Sequences that wait for a step, and requests that wait for their adapter"),
    ("lorax_batch_current_size", "Running sequences"),
    ("lorax_batch_current_max_tokens", "Tokens of the KV cache that running sequences hold"),
    ("graft_info", "The version, the model and the kernels"),
    ("graft_ready", "1 if any request can run now"),
    ("graft_kv_capacity_tokens", "The size of the KV cache"),
    ("graft_state_capacity_slots", "Slots for recurrent state, or zero if the model keeps none"),
    ("graft_state_slots", "State slots that hold a running sequence or a snapshot"),
    ("graft_requests_waiting_for_adapter", "Requests that wait for a download, a load or room"),
    ("graft_adapters", "Adapters in a tier"),
    ("graft_adapter_bytes", "What adapters fill of a tier. Memory is for one shard"),
    ("graft_adapter_capacity_bytes", "What adapters may fill of a tier"),
];

const DISTRIBUTIONS: &[(&str, &str)] = &[
    ("lorax_request_duration", "Seconds that a successful request took"),
    ("lorax_request_validation_duration", "Seconds for its template, tokens and grammar"),
    ("lorax_request_queue_duration", "Seconds that it waited for its adapter and its first step"),
    ("lorax_request_inference_duration", "Seconds from its first step to its end"),
    ("lorax_request_mean_time_per_token_duration", "Seconds of inference over a sequence's tokens"),
    ("lorax_request_input_length", "Tokens in a prompt"),
    ("lorax_request_generated_tokens", "Tokens that a sequence generated"),
    ("lorax_request_max_new_tokens", "Tokens that a sequence was allowed"),
    ("lorax_request_skipped_tokens", "Tokens that a sequence won by speculation"),
    ("lorax_request_input_count", "Inputs in a request to an encoder"),
    ("lorax_request_classify_output_count", "Entities found in an input"),
    ("lorax_batch_inference_duration", "Seconds that a step took"),
    ("lorax_batch_next_size", "Sequences that joined a step"),
    ("graft_first_token_seconds", "From a request's arrival to its first token"),
    ("graft_token_gap_seconds", "From one token of a sequence to the next"),
    ("graft_image_encoding_seconds", "What a step spent on encoding images, if it did"),
    ("graft_adapter_wait_seconds", "How long a request waited until it had its adapter"),
    ("graft_adapter_load_seconds", "How long the shards took to read an adapter"),
    ("graft_per_adapter_first_token_seconds", "From a request's arrival to its first token"),
    ("graft_per_adapter_queue_seconds", "How long a request waited for its first step"),
    ("graft_per_adapter_decode_seconds", "From a request's first token to its end"),
];

/// A distribution without buckets is a summary.
pub fn with_buckets(builder: PrometheusBuilder, limits: &Limits) -> Result<PrometheusBuilder, BuildError> {
    let lorax_seconds: Vec<f64> = (1..=35).map(|power| 0.0001 * 1.5_f64.powi(power)).collect();
    // From a millisecond to 750 s, since a download may take minutes.
    let decade = |power| [10.0, 15.0, 20.0, 30.0, 50.0, 75.0].map(|step| step * 10_f64.powi(power) / 1e4);
    let seconds: Vec<f64> = (0..6).flat_map(decade).collect();
    let up_to = |limit: usize| (1..=100).map(|step| (limit * step) as f64 / 100.0).collect::<Vec<_>>();
    let named = |name: &str| Matcher::Full(name.into());
    builder
        .set_buckets_for_metric(Matcher::Suffix("duration".into()), &lorax_seconds)?
        .set_buckets_for_metric(Matcher::Suffix("seconds".into()), &seconds)?
        .set_buckets_for_metric(named("lorax_request_input_length"), &up_to(limits.max_input_length))?
        .set_buckets_for_metric(named("lorax_request_generated_tokens"), &up_to(limits.max_total_tokens))?
        .set_buckets_for_metric(named("lorax_request_max_new_tokens"), &up_to(limits.max_total_tokens))?
        .set_buckets_for_metric(
            named("lorax_batch_next_size"),
            &(1..=1024).map(f64::from).collect::<Vec<_>>(),
        )
}

pub fn describe() {
    COUNTERS.iter().for_each(|&(name, meaning)| describe_counter!(name, meaning));
    GAUGES.iter().for_each(|&(name, meaning)| describe_gauge!(name, meaning));
    DISTRIBUTIONS.iter().for_each(|&(name, meaning)| describe_histogram!(name, meaning));
}

/// `rate` misses the event that creates a series, so those that alerts watch are there from the start.
pub fn start_at_zero(task: Task) {
    let (methods, model_failure): (&[&str], _) = match task {
        Task::Generate => (&["prefill", "decode"], "generation"),
        Task::Embed | Task::EmbedTokens => (&["embed"], "embedding_failure"),
        Task::Classify | Task::ClassifyTokens => (&["classify"], "classification_failure"),
    };
    let labelled: [(&str, &str, &[&str]); 7] = [
        ("lorax_request_failure", "err", &["bad_request", "validation", "template", "overloaded"]),
        ("lorax_request_failure", "err", &["download_adapter", "load_adapter", "dropped", "incomplete"]),
        ("lorax_request_failure", "err", &[model_failure, "unavailable"]),
        ("lorax_batch_inference_failure", "method", methods),
        ("graft_adapter_lookups_total", "found", &["device", "host", "nowhere"]),
        ("graft_adapter_loads_total", "outcome", &["ok", "failed"]),
        ("graft_adapter_evictions_total", "tier", &["device", "host"]),
    ];
    for (name, label, values) in labelled {
        values.iter().for_each(|&value| counter!(name, label => value.to_owned()).increment(0));
    }
    for name in [
        "lorax_request_count",
        "lorax_request_success",
        "graft_prompt_tokens_total",
        "graft_generated_tokens_total",
        "graft_shard_restarts",
        "graft_adapter_fallbacks_total",
        "graft_request_logger_lost_records_total",
    ] {
        counter!(name).increment(0);
    }
    for name in [
        "graft_first_token_seconds",
        "graft_token_gap_seconds",
        "graft_adapter_wait_seconds",
        "graft_adapter_load_seconds",
    ] {
        let _ = histogram!(name);
    }
}
