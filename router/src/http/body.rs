//! Reads a request's JSON, so that every complaint names its field.

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, StatusCode, header};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{ErrorKind, RequestError, Result, invalid};

pub const MAX_BYTES: usize = 2 << 20;
/// A larger body takes long enough to parse that it would delay a step.
const MAX_INLINE_BYTES: usize = 32 << 10;

pub struct JsonBody {
    pub json: Value,
    pub bearer_token: Option<String>,
}

#[derive(Deserialize)]
struct Nested<T> {
    parameters: Option<T>,
}

impl<S: Send + Sync> FromRequest<S> for JsonBody {
    type Rejection = RequestError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let is_json = is_json(request.headers());
        let bearer_token = bearer_token(request.headers());
        let bytes = Bytes::from_request(request, state).await.map_err(|rejection| {
            if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE {
                ErrorKind::BodyTooLarge.because(format!("the body must be at most {MAX_BYTES} bytes"))
            } else {
                ErrorKind::NotJson.because(rejection.body_text())
            }
        })?;
        if !is_json {
            return Err(
                ErrorKind::WrongContentType.because("the Content-Type header must be application/json")
            );
        }
        let json = if bytes.len() <= MAX_INLINE_BYTES {
            parse_object(&bytes)?
        } else {
            let parsed = tokio::task::spawn_blocking(move || parse_object(&bytes)).await;
            parsed.map_err(|_| ErrorKind::Incomplete.because("the body could not be read"))??
        };
        Ok(Self { json, bearer_token })
    }
}

impl JsonBody {
    /// serde forgets the path of a flattened field, so those are first read on their own.
    pub fn check_parameters<T: DeserializeOwned>(&self) -> Result<()> {
        self.parse::<Nested<T>>().map(|nested| drop(nested.parameters))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.json).map_err(|error| {
            let cause = in_plain_words(&error.inner().to_string());
            let path = error.path().to_string();
            let missing = cause.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
            match missing {
                Some(field) => invalid(format!("{path}.{field}").trim_start_matches('.'), "is required"),
                None => invalid(&path, format!("is not valid: {cause}")),
            }
        })
    }
}

fn parse_object(bytes: &[u8]) -> Result<Value> {
    match serde_json::from_slice(bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ErrorKind::Validation.because("the body must be a JSON object")),
        Err(error) => Err(ErrorKind::NotJson.because(format!("the body is not JSON: {error}"))),
    }
}

/// serde names Rust's types, and quotes the whole of a wrong value.
fn in_plain_words(cause: &str) -> String {
    let Some((found, expected)) = cause.rsplit_once(", expected ") else { return cause.into() };
    let expected = match expected {
        "i64" => "an integer",
        "u64" => "an integer from 0 to 18446744073709551615",
        "f64" => "a number",
        "a sequence" => "a list",
        _ if expected == "a map" || expected.starts_with("struct ") => "an object",
        _ => expected,
    };
    format!("{}, expected {expected}", found.chars().take(80).collect::<String>())
}

fn is_json(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let essence = content_type.and_then(|value| value.split(';').next()).unwrap_or("").trim().to_lowercase();
    essence
        .strip_prefix("application/")
        .is_some_and(|subtype| subtype == "json" || subtype.ends_with("+json"))
}

pub fn bearer_token(headers: &HeaderMap) -> Option<String> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim().into())
}
