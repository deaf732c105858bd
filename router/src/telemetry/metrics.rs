//! Prometheus metrics. They keep LoRAX's names, so that existing dashboards work.

use std::collections::BTreeMap;
use std::time::Duration;

use metrics::{counter, gauge, histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use serde::Serialize;

use crate::error::ErrorKind;
use crate::inference::Timings;
use crate::options::Limits;
use crate::proto::{Step, Task};
use crate::scheduler::Scheduler;

/// Samples pile up until they are folded into their buckets.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);

pub struct Metrics(PrometheusHandle);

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
    pub fn install(limits: &Limits) -> anyhow::Result<Self> {
        let seconds: Vec<f64> = (1..=35).map(|power| 0.0001 * 1.5_f64.powi(power)).collect();
        let up_to = |limit: usize| (1..=100).map(|step| (limit * step) as f64 / 100.0).collect::<Vec<_>>();
        let named = |name: &str| Matcher::Full(name.into());
        let handle = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("duration".into()), &seconds)?
            .set_buckets_for_metric(named("lorax_request_input_length"), &up_to(limits.max_input_length))?
            .set_buckets_for_metric(named("lorax_request_generated_tokens"), &up_to(limits.max_total_tokens))?
            .set_buckets_for_metric(named("lorax_request_max_new_tokens"), &up_to(limits.max_total_tokens))?
            .set_buckets_for_metric(
                named("lorax_batch_next_size"),
                &(1..=1024).map(f64::from).collect::<Vec<_>>(),
            )?
            .install_recorder()?;
        let upkeep = handle.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(UPKEEP_PERIOD).await;
                upkeep.run_upkeep();
            }
        });
        counter!("lorax_request_count").absolute(0);
        counter!("lorax_request_success").absolute(0);
        counter!("graft_shard_restarts").absolute(0);
        set_load(0, 0, 0);
        Ok(Self(handle))
    }

    pub fn as_text(&self) -> String {
        self.0.render()
    }

    pub fn as_families(&self) -> BTreeMap<String, Family> {
        let text = self.as_text();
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
            Some((
                name.into(),
                Family { r#type: kind.into(), data: lines.lines().filter_map(sample).collect() },
            ))
        };
        text.split("# TYPE ").skip(1).filter_map(family).collect()
    }
}

#[derive(Clone, Copy)]
pub struct StepShape {
    method: &'static str,
    rows: usize,
    admitted: usize,
}

impl StepShape {
    pub fn of(step: &Step, task: Task) -> Self {
        let (rows, admitted) = (step.requests.len(), step.added_requests.len());
        let drafts = step.draft_counts.iter().sum::<u32>() as usize;
        let method = match task {
            Task::Generate if admitted == 0 && step.tokens.len() == rows + drafts => "decode",
            Task::Generate => "prefill",
            Task::Embed => "embed",
            Task::ClassifyTokens => "classify",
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

pub fn count_restart() {
    counter!("graft_shard_restarts").increment(1);
}

pub fn observe_scheduler(scheduler: &Scheduler) {
    set_load(scheduler.waiting_count(), scheduler.running_count(), scheduler.held_tokens());
    counter!("graft_preemptions").absolute(scheduler.totals.preemptions);
    counter!("graft_prefix_cache_hit_tokens").absolute(scheduler.totals.cache_hit_tokens);
    counter!("graft_draft_tokens").absolute(scheduler.totals.draft_tokens);
    counter!("graft_accepted_draft_tokens").absolute(scheduler.totals.accepted_draft_tokens);
}

fn set_load(waiting: usize, running: usize, held_tokens: usize) {
    gauge!("lorax_queue_length").set(waiting as f64);
    gauge!("lorax_batch_current_size").set(running as f64);
    gauge!("lorax_batch_current_max_tokens").set(held_tokens as f64);
}

pub fn count_request() {
    counter!("lorax_request_count").increment(1);
}

pub fn count_failure(kind: ErrorKind) {
    let cause = match kind {
        ErrorKind::NoSuchRoute | ErrorKind::Unauthorized | ErrorKind::Forbidden | ErrorKind::Unhealthy => {
            return;
        }
        ErrorKind::WrongMethod
        | ErrorKind::NotJson
        | ErrorKind::BodyTooLarge
        | ErrorKind::BodyTooSlow
        | ErrorKind::WrongContentType => "bad_request",
        ErrorKind::Validation | ErrorKind::Tool => "validation",
        ErrorKind::Template | ErrorKind::MissingTemplateVariable => "template",
        ErrorKind::MissingAdapter => "download_adapter",
        ErrorKind::Unservable | ErrorKind::Generation => "generation",
        ErrorKind::Overloaded => "overloaded",
        ErrorKind::Incomplete => "incomplete",
    };
    counter!("lorax_request_failure", "err" => cause).increment(1);
}

pub fn count_dropped_request() {
    counter!("lorax_request_failure", "err" => "dropped").increment(1);
}

pub fn observe_success(timings: &Timings) {
    counter!("lorax_request_success").increment(1);
    histogram!("lorax_request_duration").record(timings.total());
    histogram!("lorax_request_validation_duration").record(timings.validation);
    histogram!("lorax_request_queue_duration").record(timings.queue);
    histogram!("lorax_request_inference_duration").record(timings.inference);
}

pub fn observe_sequence(prompt_tokens: usize, max_new_tokens: usize, generated: usize, inference: Duration) {
    histogram!("lorax_request_input_length").record(prompt_tokens as f64);
    histogram!("lorax_request_max_new_tokens").record(max_new_tokens as f64);
    histogram!("lorax_request_generated_tokens").record(generated as f64);
    histogram!("lorax_request_mean_time_per_token_duration").record(inference / generated.max(1) as u32);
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
