//! Graft's router. It speaks HTTP and makes every decision; the shards only run its steps.
//!
//! A request passes through `http` (its API's shape), `inference` (its adapter, tokens and limits),
//! `shards::engine` and `scheduler` (its rows in each step), and comes back through `text`.

mod adapters;
mod error;
mod http;
mod inference;
mod launcher;
mod options;
mod proto;
mod scheduler;
mod shards;
mod telemetry;
mod text;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::serve::ListenerExt;
use clap::Parser;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::adapters::Adapters;
use crate::inference::Inference;
use crate::options::Options;
use crate::shards::{Engine, Shards};
use crate::telemetry::{Metrics, RequestLog};
use crate::text::{TextModel, TextModels};

const DRAIN_TIME: Duration = Duration::from_secs(90);
/// For open requests to receive their errors once a shard is lost.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

fn main() -> ExitCode {
    let options = Options::parse();
    telemetry::start_logging(&options.log_level, options.json_output);
    launcher::exit_with_launcher();
    match run(&options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            launcher::report_failure(&error);
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    // One thread, so that a reply becomes the next step without waking another, and the cores stay
    // with the kernels. Whatever is slow goes to the blocking pool.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(2 * options.validation_workers.get() + cores)
        .thread_stack_size(text::COMPILER_STACK_BYTES)
        .build()?;
    let outcome = runtime.block_on(start(options));
    runtime.shutdown_background();
    outcome
}

async fn start(options: &Options) -> Result<()> {
    let metrics = Metrics::install(&options.limits)?;
    let request_log = RequestLog::new(options.request_logger_url.as_deref(), &options.model_id)?;
    let shards = Arc::new(Shards::connect(&options.shard_sockets).await?);
    shards.check_limits(&options.limits)?;
    let text = TextModel::load(&options.tokenizer_folder, shards.state.vocab_size as usize)?;
    let texts = Arc::new(TextModels::new(text));
    let (engine, engine_failure) = Engine::start(&shards, options.prefix_caching, options.timeouts);
    let adapters = Adapters::start(&options.adapters, shards.clone(), engine.clone(), texts.clone()).await?;
    let inference = Inference::new(options, &shards.state, texts, adapters, engine, request_log);
    let routes = http::routes(options, &shards, inference, metrics)?;

    let address = SocketAddr::new(options.hostname, options.port);
    let listener = listen(address).map_err(|error| {
        anyhow!("cannot listen on {address}: {error}. Choose another address with --port or --hostname")
    })?;
    serve(listener, routes, engine_failure).await
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096) // The default backlog is too short for a burst of clients.
}

/// Serves until a signal arrives or a shard is lost, then lets the open requests end.
async fn serve(
    listener: TcpListener,
    routes: axum::Router,
    mut engine_failure: JoinHandle<anyhow::Error>,
) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    launcher::report_ready(listener.local_addr()?);

    let listener = listener.tap_io(|connection| {
        if let Err(error) = connection.set_nodelay(true) {
            tracing::debug!(%error, "cannot set TCP_NODELAY");
        }
    });
    let (stop_accepting, stopped) = oneshot::channel::<()>();
    let server = axum::serve(listener, routes).with_graceful_shutdown(async {
        let _ = stopped.await;
    });
    let server = tokio::spawn(server.into_future());

    let (outcome, patience) = tokio::select! {
        _ = terminate.recv() => (Ok(()), DRAIN_TIME),
        _ = interrupt.recv() => (Ok(()), DRAIN_TIME),
        failure = &mut engine_failure => (Err(failure.context("the scheduler crashed")?), FAREWELL_TIME),
    };
    drop(stop_accepting);
    if tokio::time::timeout(patience, server).await.is_err() {
        tracing::warn!("closing the connections that are still open after {patience:?}");
    }
    outcome
}
