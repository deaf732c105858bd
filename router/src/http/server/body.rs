//! Reads a request's JSON, so that every complaint names its field.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, header};
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::http::App;
use crate::http::server::caller::Caller;
use crate::inference::Workers;
use crate::types::error::{ErrorKind, RequestError, Result, invalid};

/// Apart from images.
const MAX_BYTES: usize = 2 << 20;
/// A run of base64 that is this long counts as an image, wherever its JSON writer has put spaces.
const SHORTEST_IMAGE_BYTES: usize = 1 << 10;
/// The routes that take images.
const IMAGE_PATHS: [&str; 10] = [
    "/",
    "/invocations",
    "/generate",
    "/generate_stream",
    "/tokenize",
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
];
/// For all the long bodies that are being read or wait to be parsed. Short ones never lack room.
const MAX_BUFFERED_BYTES: usize = 256 << 20;
/// serde_json's own limit.
const MAX_DEPTH: usize = 127;

pub struct BodyLimits {
    time: Duration,
    /// How much longer a body may be for its images.
    image_bytes: usize,
    room: Semaphore,
}

pub struct JsonBody {
    pub json: Value,
    pub(in crate::http) caller: Caller,
}

#[derive(Deserialize)]
struct Nested<T> {
    parameters: Option<T>,
}

impl BodyLimits {
    /// `largest_image` is zero if the server takes none. A body has room for three of those, in base64.
    pub fn new(time: Duration, largest_image: usize) -> Self {
        let image_bytes = 4 * largest_image;
        Self { time, image_bytes, room: Semaphore::new(MAX_BUFFERED_BYTES.max(2 * image_bytes)) }
    }

    /// Room is taken as the bytes arrive, so a mere Content-Length holds none.
    async fn read(&self, body: Body, most_bytes: usize) -> Result<(Vec<u8>, Vec<SemaphorePermit<'_>>)> {
        let (mut chunks, mut bytes, mut room) = (body.into_data_stream(), Vec::new(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|error| ErrorKind::NotJson.because(format!("the body broke off: {error}")))?;
            bytes.extend_from_slice(&chunk);
            if bytes.len() > most_bytes {
                return Err(
                    ErrorKind::BodyTooLarge.because(format!("the body must be at most {most_bytes} bytes"))
                );
            }
            while bytes.len() > (room.len() + 1) * Workers::SHORT_BYTES {
                let full =
                    |_| ErrorKind::Overloaded.because("too many long requests are arriving. Retry shortly");
                room.push(self.room.try_acquire_many(Workers::SHORT_BYTES as u32).map_err(full)?);
            }
        }
        Ok((bytes, room))
    }
}

impl FromRequest<Arc<App>> for JsonBody {
    type Rejection = RequestError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let (head, body) = request.into_parts();
        let time = app.bodies.time;
        let image_bytes = if IMAGE_PATHS.contains(&head.uri.path()) { app.bodies.image_bytes } else { 0 };
        let (bytes, _room) = tokio::time::timeout(time, app.bodies.read(body, MAX_BYTES + image_bytes))
            .await
            .map_err(|_| {
                ErrorKind::BodyTooSlow
                    .because(format!("the body must arrive within {time:?} (--client-timeout-s)"))
            })??;
        if !is_json(&head.headers) {
            return Err(
                ErrorKind::WrongContentType.because("the Content-Type header must be application/json")
            );
        }
        let (bytes_read, fields) = (bytes.len(), app.fields.clone());
        let path = head.uri.path().to_owned();
        let parse = move || {
            check_size_without_images(&bytes)?;
            parse_object(&bytes).and_then(|json| fields.check(&path, &json).map(|()| json))
        };
        // A long body takes long enough to parse that it would delay a step.
        let mut json = match bytes_read <= Workers::SHORT_BYTES {
            true => parse()?,
            false => app.inference.workers.read(bytes_read, parse).await?,
        };
        Ok(Self { caller: Caller::of(&head, &mut json, &app.keys), json })
    }
}

impl JsonBody {
    /// Frees the JSON, which may be far larger than its text, before the request waits for anything.
    pub fn into_caller(self) -> Caller {
        self.caller
    }

    /// serde forgets the path of a flattened field, so those are first read on their own.
    pub fn check_parameters<T: DeserializeOwned>(&self) -> Result<()> {
        self.parse::<Nested<T>>().map(|nested| drop(nested.parameters))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        parse(&self.json)
    }
}

pub fn parse<T: DeserializeOwned>(json: &Value) -> Result<T> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let cause = in_plain_words(&error.inner().to_string());
        let path = error.path().to_string();
        let missing = cause.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
        match missing {
            Some(field) => invalid(format!("{path}.{field}").trim_start_matches('.'), "is required"),
            None => invalid(&path, format!("is not valid: {cause}")),
        }
    })
}

/// Before it is parsed, since JSON of small values takes tens of times its size.
fn check_size_without_images(body: &[u8]) -> Result<()> {
    if body.len() <= MAX_BYTES {
        return Ok(());
    }
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/=-_%\\".contains(byte);
    let runs = body.split(|byte| !is_base64(byte)).map(<[u8]>::len);
    let others = body.len() - runs.filter(|&length| length >= SHORTEST_IMAGE_BYTES).sum::<usize>();
    let too_large = format!("the body must be at most {MAX_BYTES} bytes, apart from images in base64");
    if others <= MAX_BYTES { Ok(()) } else { Err(ErrorKind::BodyTooLarge.because(too_large)) }
}

pub(in crate::http) fn parse_object(bytes: &[u8]) -> Result<Value> {
    match serde_json::from_slice(bytes) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ErrorKind::Validation.because("the body must be a JSON object")),
        Err(error) if error.to_string().starts_with("recursion limit") => {
            Err(ErrorKind::NotJson
                .because(format!("the body may nest at most {MAX_DEPTH} lists and objects")))
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_base64_makes_a_body_longer_however_it_is_escaped() {
        let body = |unit: &str| format!(r#"{{"data" : "{}"}}"#, unit.repeat(MAX_BYTES / unit.len()));
        assert!(check_size_without_images(body(r"AA\/A\u002B\n").as_bytes()).is_ok());
        assert!(check_size_without_images(body("some words ").as_bytes()).is_err());
    }

    #[tokio::test]
    async fn long_bodies_share_their_room_and_short_ones_need_none() {
        let limits = BodyLimits {
            time: Duration::MAX,
            image_bytes: 0,
            room: Semaphore::new(3 * Workers::SHORT_BYTES),
        };
        let read = |shares| limits.read(Body::from(vec![b' '; shares * Workers::SHORT_BYTES]), MAX_BYTES);
        let first = read(4).await.unwrap();
        assert_eq!(read(2).await.unwrap_err().kind, ErrorKind::Overloaded);
        assert!(read(1).await.is_ok());
        drop(first);
        assert!(read(4).await.is_ok());
    }
}
