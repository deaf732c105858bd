//! Writes the log on a thread of its own, so that a reader who stalls cannot stall a step.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use super::metrics;

const MAX_WAITING_LINES: usize = 4096;
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Dropping it waits for the lines that are not yet written.
pub struct Logs(Arc<Queue>);

struct Queue(SyncSender<Entry>);

enum Entry {
    Line(String),
    Flush(SyncSender<()>),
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
        let (sender, entries) = mpsc::sync_channel(MAX_WAITING_LINES);
        std::thread::spawn(move || write_entries(&entries));
        let queue = Arc::new(Queue(sender));
        let logs = tracing_subscriber::fmt()
            .with_env_filter(EnvFilter::builder().parse_lossy(directives))
            .with_writer(queue.clone())
            .with_target(as_json);
        if as_json {
            logs.json().flatten_event(true).init();
            std::panic::set_hook(Box::new(|panic| tracing::error!(cause = panic.to_string(), "a panic")));
        } else {
            logs.with_ansi(io::stderr().is_terminal()).init();
        }
        Self(queue)
    }
}

impl Drop for Logs {
    fn drop(&mut self) {
        let (done, flushed) = mpsc::sync_channel(1);
        if self.0.0.try_send(Entry::Flush(done)).is_ok() {
            let _ = flushed.recv_timeout(FLUSH_TIME);
        }
    }
}

/// The subscriber writes each event whole, in one call.
impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(Entry::Line(String::from_utf8_lossy(line).into_owned())).is_err() {
            metrics::count_dropped_log_line();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_entries(entries: &Receiver<Entry>) {
    for entry in entries {
        match entry {
            Entry::Line(line) => _ = io::stderr().write_all(without_rare_controls(&line).as_bytes()),
            Entry::Flush(done) => _ = done.send(()),
        }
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
