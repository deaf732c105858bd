//! Graft's router. It speaks HTTP and makes every decision; the shards only run its steps.
//!
//! A request passes through `http` (its API's shape), `inference` (its adapter, tokens and limits),
//! `engine` and `scheduler` (its rows in each step) and `shards`, and comes back through `text`.
//! Imports point one way, in the order that `scripts/check_router_layers.py` holds.

mod adapters;
mod engine;
mod http;
mod inference;
mod launcher;
mod scheduler;
mod shards;
mod telemetry;
mod text;
mod types;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use clap::Parser;

use crate::adapters::Adapters;
use crate::engine::Engine;
use crate::inference::Inference;
use crate::launcher::Notes;
use crate::shards::Shards;
use crate::telemetry::{Collector, Logs, Metrics, Reporter, RequestLog};
use crate::text::{TextModel, TextModels};
use crate::types::options::Options;

fn main() -> ExitCode {
    let options = Options::parse();
    let logs = Logs::start(&options.telemetry.log_level, options.telemetry.json_output);
    match run(&options, &logs) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            launcher::report_failure(&error);
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options, logs: &Logs) -> Result<()> {
    let notes = Notes::receive()?;
    launcher::exit_with_launcher();
    // One thread, so that a reply becomes the next step without waking another, and the cores stay
    // with the kernels. Whatever is slow goes to the blocking pool.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(inference::Workers::KINDS * (options.validation_workers.get() + 1) + cores)
        .thread_stack_size(text::COMPILER_STACK_BYTES)
        .build()?;
    launcher::start_heartbeat(runtime.handle().clone());
    let collector = Collector::connect(&options.telemetry)?;
    let reporter = Reporter::new(&options.telemetry, collector.as_ref().map(Collector::tracer));
    let outcome = runtime.block_on(start(options, reporter, logs, &notes));
    // This cancels the requests that are still open, which ends their spans.
    runtime.shutdown_background();
    if let Some(collector) = collector {
        collector.close();
    }
    outcome
}

async fn start(options: &Options, reporter: Reporter, logs: &Logs, notes: &Notes) -> Result<()> {
    let request_log = RequestLog::new(options.request_logger_url.as_deref(), &options.model_id)?;
    let shards = Arc::new(Shards::connect(&options.shard_sockets).await?);
    shards.check_limits(&options.limits)?;
    let metrics = Metrics::install(options, &shards.state, &shards.plan, logs.lost_lines())?;
    let text = TextModel::load(&options.tokenizer_folder, shards.state.vocab_size as usize)?;
    let texts = Arc::new(TextModels::new(text));
    let (engine, engine_failure) = Engine::start(&shards, options);
    let adapters =
        Adapters::start(&options.adapters, shards.clone(), engine.clone(), texts.clone(), notes).await?;
    let inference = Inference::new(options, &shards, texts, adapters, engine.clone(), request_log.clone())?;
    let routes = http::routes(options, &shards, inference, metrics, reporter, notes)?;
    let outcome = http::serve(options, routes, &engine, engine_failure).await;
    if let Some(request_log) = request_log {
        request_log.flush().await;
    }
    outcome
}
