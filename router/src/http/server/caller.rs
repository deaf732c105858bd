//! Who is calling, as far as the request's keys and tokens tell.

use axum::http::request::Parts;
use serde_json::Value;

use crate::http::server::keys::{Keys, bearer_token, sent_keys};
use crate::types::identity::Identity;

const TOKEN_PLACES: [&str; 2] = ["/api_token", "/parameters/api_token"];

/// Not `Debug`, so that tokens cannot reach a log.
#[derive(Default)]
pub struct Caller {
    /// Unless it is one of the server's own keys.
    pub bearer_token: Option<String>,
    pub identity: Identity,
}

impl Caller {
    /// Takes the server's own keys out of the body, since they must never reach an adapter's source.
    pub fn of(head: &Parts, body: &mut Value, keys: &Keys) -> Self {
        let mut identity = head.extensions.get::<Identity>().cloned().expect("the guard names every caller");
        for place in TOKEN_PLACES {
            let Some(token) = body.pointer_mut(place) else { continue };
            let Some(secret) = token.as_str() else { continue };
            identity = identity.with_secret(secret);
            if keys.include(secret) {
                token.take();
            }
        }
        // On other routes, an `x-api-key` may be a gateway's, which no adapter's source should see.
        let is_anthropic = head.uri.path().starts_with("/v1/messages");
        let sent = if is_anthropic { sent_keys(&head.headers).next() } else { bearer_token(&head.headers) };
        let bearer_token = sent.filter(|token| !keys.include(token));
        Self { bearer_token: bearer_token.map(Into::into), identity }
    }
}
