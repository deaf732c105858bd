//! Logs, metrics, traces and the request logger.

mod collector;
mod logs;
pub mod metrics;
mod report;
mod request_log;
mod span;

pub use self::collector::Collector;
pub use self::logs::Logs;
pub use self::metrics::Metrics;
pub use self::report::{Report, Reporter, Stage, Stopwatch};
pub use self::request_log::RequestLog;
pub use self::span::Span;
