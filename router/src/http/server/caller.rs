//! Who is calling, as far as the request's keys and tokens tell.

use axum::http::HeaderMap;
use serde_json::{Value, json};

use crate::http::fields::controls::short;
use crate::http::server::keys::{Keys, bearer_token};
use crate::types::error::Result;

const TOKEN_PLACES: [&str; 2] = ["/api_token", "/parameters/api_token"];

/// Not `Debug`, so that tokens cannot reach a log.
#[derive(Default)]
pub struct Caller {
    /// Unless it is one of the server's own keys.
    pub bearer_token: Option<String>,
    /// A hash of all that the caller has sent to prove who it is.
    identity: String,
}

impl Caller {
    /// Takes the server's own keys out of the body, since they must never reach an adapter's source.
    pub fn of(headers: &HeaderMap, body: &mut Value, keys: &Keys) -> Self {
        let bearer_token = bearer_token(headers);
        let in_body = TOKEN_PLACES.into_iter().filter_map(|place| body.pointer(place)?.as_str());
        let secrets: Vec<&str> = bearer_token.into_iter().chain(in_body).collect();
        let identity = blake3::hash(json!(secrets).to_string().as_bytes()).to_string();
        for place in TOKEN_PLACES {
            if let Some(token) = body.pointer_mut(place)
                && token.as_str().is_some_and(|token| keys.include(token))
            {
                token.take();
            }
        }
        Self { bearer_token: bearer_token.filter(|token| !keys.include(token)).map(Into::into), identity }
    }

    /// A hit in the prefix cache shows in a reply's timing, so callers with different secrets share none.
    pub fn cache_salt(&self, chosen: Option<String>) -> Result<String> {
        Ok(self.identity.clone() + &short("cache_salt", chosen)?.unwrap_or_default())
    }
}
