//! A failure's status and shape, in each API.

use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use crate::types::error::{ErrorKind, RequestError};

#[derive(Serialize, ToSchema)]
pub struct NativeErrorBody {
    error: String,
    error_type: &'static str,
}

#[derive(Serialize, ToSchema)]
pub struct OpenAiErrorBody {
    pub error: OpenAiErrorDetails,
    /// As in the native API.
    error_type: &'static str,
}

#[derive(Serialize, ToSchema)]
pub struct OpenAiErrorDetails {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: &'static str,
}

#[derive(Serialize, ToSchema)]
pub struct AnthropicErrorBody {
    r#type: &'static str,
    error: AnthropicErrorDetails,
}

#[derive(Serialize, ToSchema)]
struct AnthropicErrorDetails {
    r#type: &'static str,
    message: String,
}

pub struct OpenAiError(RequestError);
pub struct AnthropicError(RequestError);

fn native_status_and_type(kind: ErrorKind) -> (StatusCode, &'static str) {
    match kind {
        ErrorKind::NotJson => (StatusCode::BAD_REQUEST, "bad_request"),
        ErrorKind::BodyTooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "bad_request"),
        ErrorKind::BodyTooSlow => (StatusCode::REQUEST_TIMEOUT, "bad_request"),
        ErrorKind::WrongContentType => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "bad_request"),
        ErrorKind::NoSuchRoute => (StatusCode::NOT_FOUND, "not_found"),
        ErrorKind::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "bad_request"),
        ErrorKind::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
        ErrorKind::Forbidden => (StatusCode::FORBIDDEN, "forbidden"),
        ErrorKind::Validation | ErrorKind::ContextLength => (StatusCode::UNPROCESSABLE_ENTITY, "validation"),
        ErrorKind::Template => (StatusCode::UNPROCESSABLE_ENTITY, "template_error"),
        ErrorKind::MissingTemplateVariable => (StatusCode::UNPROCESSABLE_ENTITY, "missing_template_variable"),
        ErrorKind::Tool => (StatusCode::UNPROCESSABLE_ENTITY, "tool_error"),
        ErrorKind::MissingAdapter | ErrorKind::Unservable | ErrorKind::Generation => {
            (StatusCode::FAILED_DEPENDENCY, "generation")
        }
        ErrorKind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
        ErrorKind::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        ErrorKind::Aborted => (StatusCode::SERVICE_UNAVAILABLE, "aborted"),
        ErrorKind::Incomplete => (StatusCode::INTERNAL_SERVER_ERROR, "incomplete_generation"),
        ErrorKind::Unhealthy => (StatusCode::SERVICE_UNAVAILABLE, "healthcheck"),
    }
}

fn openai_status(kind: ErrorKind) -> StatusCode {
    match (kind, native_status_and_type(kind).0) {
        (ErrorKind::MissingAdapter, _) => StatusCode::NOT_FOUND,
        (ErrorKind::Unservable, _) | (_, StatusCode::UNPROCESSABLE_ENTITY) => StatusCode::BAD_REQUEST,
        (_, status) => status,
    }
}

pub fn native_body(error: RequestError) -> NativeErrorBody {
    NativeErrorBody { error_type: native_status_and_type(error.kind).1, error: error.message }
}

pub fn openai_body(error: RequestError) -> OpenAiErrorBody {
    let error_type = native_status_and_type(error.kind).1;
    let (r#type, code) = match error.kind {
        ErrorKind::MissingAdapter => ("invalid_request_error", "model_not_found"),
        ErrorKind::ContextLength => ("invalid_request_error", "context_length_exceeded"),
        ErrorKind::Overloaded => ("rate_limit_error", error_type),
        ErrorKind::Generation | ErrorKind::Incomplete | ErrorKind::Unavailable | ErrorKind::Aborted => {
            ("server_error", error_type)
        }
        _ => ("invalid_request_error", error_type),
    };
    let message = match error.kind {
        // LiteLLM and LangChain recognize the error by these words.
        ErrorKind::ContextLength => format!("This model's maximum context length is exceeded: {error}"),
        _ => error.message,
    };
    let details = OpenAiErrorDetails { message, r#type, param: error.field, code };
    OpenAiErrorBody { error: details, error_type }
}

pub fn anthropic_body(error: RequestError) -> AnthropicErrorBody {
    let r#type = match openai_status(error.kind) {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.is_server_error() || error.kind == ErrorKind::Generation => "api_error",
        _ => "invalid_request_error",
    };
    let message = match error.kind {
        // Anthropic's own words for it, which agents may look for.
        ErrorKind::ContextLength => format!("prompt is too long: {error}"),
        _ => error.message,
    };
    AnthropicErrorBody { r#type: "error", error: AnthropicErrorDetails { r#type, message } }
}

/// The error goes along for the request's report.
fn respond<Body: Serialize>(
    status: StatusCode,
    error: RequestError,
    body: fn(RequestError) -> Body,
) -> Response {
    let seconds = error.retry_after.map_or(1.0, |wait| wait.as_secs_f64().ceil());
    let retry = matches!(error.kind, ErrorKind::Overloaded | ErrorKind::Unavailable)
        .then(|| [(header::RETRY_AFTER, seconds.to_string())]);
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
    (status, retry, challenge, Extension(error.clone()), Json(body(error))).into_response()
}

impl IntoResponse for RequestError {
    fn into_response(self) -> Response {
        respond(native_status_and_type(self.kind).0, self, native_body)
    }
}

impl From<RequestError> for OpenAiError {
    fn from(error: RequestError) -> Self {
        Self(error)
    }
}

impl IntoResponse for OpenAiError {
    fn into_response(self) -> Response {
        respond(openai_status(self.0.kind), self.0, openai_body)
    }
}

impl From<RequestError> for AnthropicError {
    fn from(error: RequestError) -> Self {
        Self(error)
    }
}

impl IntoResponse for AnthropicError {
    fn into_response(self) -> Response {
        respond(openai_status(self.0.kind), self.0, anthropic_body)
    }
}

pub async fn no_such_route(method: Method, uri: Uri) -> Response {
    let error = ErrorKind::NoSuchRoute.because(format!("there is no {method} {}. See /docs", uri.path()));
    refuse(&uri, error)
}

pub async fn wrong_method(method: Method, uri: Uri) -> Response {
    refuse(&uri, ErrorKind::WrongMethod.because(format!("{} does not take {method}. See /docs", uri.path())))
}

/// In the shape of the API that the path belongs to.
pub fn refuse(uri: &Uri, error: RequestError) -> Response {
    match uri.path() {
        path if path.starts_with("/v1/messages") => AnthropicError(error).into_response(),
        path if path.contains("/v1/") => OpenAiError(error).into_response(),
        _ => error.into_response(),
    }
}
