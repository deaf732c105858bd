//! Accepts connections, closes those whose clients stall, and drains the rest at the end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio_io_timeout::TimeoutWriter;

use crate::engine::Engine;
use crate::launcher;
use crate::types::options::Options;

const DRAIN_TIME: Duration = Duration::from_secs(90);
/// For open requests to receive their errors once the scheduler has failed.
const FAREWELL_TIME: Duration = Duration::from_secs(2);
/// Beyond those of the admitted requests: idle ones, probes, and requests that will be refused.
const SPARE_CONNECTIONS: usize = 8192;
/// For the shards, the store, tokenizers and the request logger.
const RESERVED_FILES: usize = 384;
/// For a request's headers, and for the part of a stream that its client has not taken.
const BUFFER_BYTES: usize = 64 << 10;

/// Serves until a signal arrives or `failure` ends, then lets the open requests end.
pub async fn serve(
    options: &Options,
    routes: Router,
    engine: &Engine,
    failure: JoinHandle<anyhow::Error>,
) -> Result<()> {
    let address = SocketAddr::new(options.hostname, options.port);
    let listener = listen(address).map_err(|error| {
        anyhow!("cannot listen on {address}: {error}. Choose another address with --port or --hostname")
    })?;
    let most = connection_limit(options.limits.max_concurrent_requests)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    launcher::report_ready(listener.local_addr()?);

    let open = GracefulShutdown::new();
    let (outcome, patience) = tokio::select! {
        never = accept(listener, routes, &open, most, options.client_timeout) => match never {},
        _ = terminate.recv() => (Ok(()), DRAIN_TIME),
        _ = interrupt.recv() => (Ok(()), DRAIN_TIME),
        failure = failure => (Err(failure.context("the scheduler crashed")?), FAREWELL_TIME),
    };
    // Nobody could resume a paused server once its port has closed.
    engine.resume().await;
    if tokio::time::timeout(patience, open.shutdown()).await.is_err() {
        tracing::warn!("closing the connections that are still open after {patience:?}");
    }
    outcome
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096) // The default backlog is too short for a burst of clients.
}

/// Raises the soft limit on open files, which is often 1,024, and stays within what it gets.
fn connection_limit(max_requests: usize) -> Result<usize> {
    let wanted = 2 * max_requests + SPARE_CONNECTIONS;
    let files = rlimit::increase_nofile_limit((wanted + RESERVED_FILES) as u64)
        .context("cannot raise the limit on open files")? as usize;
    let most = wanted.min(files - RESERVED_FILES.min(files / 2));
    if most < max_requests {
        tracing::warn!(
            "only {most} clients can connect at once. Raise the hard limit on open files (ulimit -n)"
        );
    }
    Ok(most)
}

/// Beyond `most` open connections, new ones wait in the system's backlog.
async fn accept(
    mut listener: TcpListener,
    routes: Router,
    open: &GracefulShutdown,
    most: usize,
    client_timeout: Duration,
) -> std::convert::Infallible {
    let room = Arc::new(Semaphore::new(most));
    let mut http = http1::Builder::new();
    // The time for the next headers starts when a reply ends, so it also closes idle connections.
    http.timer(TokioTimer::new()).header_read_timeout(client_timeout);
    http.max_header_size(BUFFER_BYTES).max_buf_size(BUFFER_BYTES);
    loop {
        let place = room.clone().acquire_owned().await;
        // axum's `accept` logs a failure, waits, and tries again.
        let (socket, _) = Listener::accept(&mut listener).await;
        if let Err(error) = socket.set_nodelay(true) {
            tracing::debug!(%error, "cannot set TCP_NODELAY");
        }
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(client_timeout));
        let service = TowerToHyperService::new(routes.clone());
        let connection = open.watch(http.serve_connection(TokioIo::new(Box::pin(socket)), service));
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(%error, "a connection was closed");
            }
            drop(place);
        });
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test]
    async fn a_client_beyond_the_limit_is_served_once_an_idle_one_is_closed() {
        let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let (began, timeout) = (Instant::now(), Duration::from_millis(500));
        tokio::spawn(
            async move { accept(listener, Router::new(), &GracefulShutdown::new(), 1, timeout).await },
        );

        let _idle = TcpStream::connect(address).await.unwrap();
        let mut next = TcpStream::connect(address).await.unwrap();
        next.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        let first_byte = tokio::time::timeout(Duration::from_secs(60), next.read_u8()).await;
        assert_eq!(first_byte.unwrap().unwrap(), b'H');
        assert!(began.elapsed() >= timeout);
    }
}
