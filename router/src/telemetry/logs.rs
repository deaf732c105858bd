//! Writes the log on a thread of its own, so that a reader who stalls cannot stall a step.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

const MAX_WAITING_LINES: usize = 4096;

/// Dropping it waits a moment for the lines that are not yet written.
pub struct Logs {
    lost: LostLines,
    _worker: WorkerGuard,
}

#[derive(Clone)]
pub struct LostLines {
    unqueued: ErrorCounter,
    unwritten: Arc<AtomicU64>,
}

struct Stderr {
    unwritten: Arc<AtomicU64>,
}

impl Logs {
    /// `level` is a level's name, or `tracing` directives. A bare name applies to the router's own code
    /// only, because libraries' debugging output may quote headers.
    pub fn start(level: &str, as_json: bool) -> Self {
        let directives = match level.to_lowercase().as_str() {
            "" => "error,graft_router=info".into(),
            "warning" => "warn".into(),
            "critical" => "error".into(),
            name if name.parse::<LevelFilter>().is_ok() => format!("error,graft_router={name}"),
            _ => format!("warn,{level}"),
        };
        let unwritten = Arc::<AtomicU64>::default();
        let (queue, worker) = NonBlockingBuilder::default()
            .buffered_lines_limit(MAX_WAITING_LINES)
            .finish(Stderr { unwritten: unwritten.clone() });
        let lost = LostLines { unqueued: queue.error_counter(), unwritten };
        let logs = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::builder().parse_lossy(directives))
            .with_writer(queue)
            .with_target(as_json);
        if as_json {
            logs.json().flatten_event(true).init();
        } else {
            logs.with_ansi(io::stderr().is_terminal()).init();
        }
        // The usual hook writes to stderr itself, and would wait for it.
        std::panic::set_hook(Box::new(|panic| tracing::error!(cause = panic.to_string(), "a panic")));
        Self { lost, _worker: worker }
    }

    pub fn lost_lines(&self) -> LostLines {
        self.lost.clone()
    }
}

impl LostLines {
    pub fn count(&self) -> u64 {
        self.unqueued.dropped_lines() as u64 + self.unwritten.load(Ordering::Relaxed)
    }
}

/// The worker writes each event whole, in one call.
impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let plain = without_rare_controls(&String::from_utf8_lossy(line));
        if io::stderr().write_all(plain.as_bytes()).is_err() {
            self.unwritten.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// JSON leaves these as they are, but terminals obey them and some readers end a line at them.
fn without_rare_controls(line: &str) -> String {
    let mut plain = String::with_capacity(line.len());
    for character in line.chars() {
        match character {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' => plain += &format!("\\u{:04x}", character as u32),
            _ => plain.push(character),
        }
    }
    plain
}
