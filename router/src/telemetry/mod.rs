//! Logs, metrics and the request logger.

pub mod metrics;
mod request_log;

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

pub use self::metrics::Metrics;
pub use self::request_log::RequestLog;

/// `level` is a level's name, or `tracing` directives. A bare name applies to the router's own code
/// only, because libraries' debugging output may quote headers.
pub fn start_logging(level: &str, as_json: bool) {
    let directives = match level.to_lowercase().as_str() {
        "" | "warning" => "warn".into(),
        "critical" => "error".into(),
        name if name.parse::<LevelFilter>().is_ok() => format!("error,graft_router={name}"),
        _ => format!("warn,{level}"),
    };
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::builder().parse_lossy(directives))
        .with_writer(std::io::stderr)
        .with_target(false);
    if as_json {
        logs.json().flatten_event(true).init();
    } else {
        logs.with_ansi(std::io::stderr().is_terminal()).init();
    }
}
