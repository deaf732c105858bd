//! Why a request failed. Each API turns the kind into its own status and shape.

use std::fmt::Display;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    NotJson,
    BodyTooLarge,
    BodyTooSlow,
    WrongContentType,
    NoSuchRoute,
    WrongMethod,
    Unauthorized,
    Forbidden,
    Validation,
    /// The prompt, or the prompt with its output, has too many tokens.
    ContextLength,
    Template,
    MissingTemplateVariable,
    Tool,
    /// The adapter does not exist, or not for this caller.
    MissingAdapter,
    /// Well formed, but not for this server: a mismatched adapter, a bad schema, another task.
    Unservable,
    /// The model or an adapter's source failed.
    Generation,
    Overloaded,
    /// Something that the request needs is down for now.
    Unavailable,
    /// The server itself failed before the result was complete.
    Incomplete,
    Unhealthy,
    /// The operator paused the server, and ended what was running.
    Aborted,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct RequestError {
    pub kind: ErrorKind,
    pub message: String,
    pub field: Option<String>,
    /// When an overloaded or unavailable server may be asked again, if that is known.
    pub retry_after: Option<Duration>,
}

pub type Result<T, E = RequestError> = std::result::Result<T, E>;

impl ErrorKind {
    pub fn because(self, message: impl Into<String>) -> RequestError {
        RequestError { kind: self, message: message.into(), field: None, retry_after: None }
    }

    /// `complaint` continues a sentence that begins with the field's name.
    pub fn in_field(self, field: &str, complaint: impl Display) -> RequestError {
        RequestError { field: Some(field.into()), ..self.because(format!("`{field}` {complaint}")) }
    }
}

pub fn invalid(field: &str, complaint: impl Display) -> RequestError {
    ErrorKind::Validation.in_field(field, complaint)
}
