//! Who may call: the API key for all but health checks and the playground, the admin key for admin routes.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::Response;

use crate::http::errors::{OpenAiError, refuse};
use crate::http::{App, AppState, playground};
use crate::types::error::ErrorKind;
use crate::types::options::Options;

const HEALTH_CHECKS: [&str; 4] = ["/", "/health", "/ping", "/ready"];

/// Hashes, which blake3 compares in constant time whatever the keys' lengths.
pub struct Keys {
    api: Vec<blake3::Hash>,
    admin: Vec<blake3::Hash>,
}

impl Keys {
    pub fn new(options: &Options) -> Self {
        let hashes = |keys: &[String]| keys.iter().map(|key| hash(key)).collect();
        Self { api: hashes(&options.api_keys), admin: hashes(&options.admin_keys) }
    }

    pub fn guard_all_routes(&self) -> bool {
        !self.api.is_empty()
    }

    pub fn include(&self, token: &str) -> bool {
        let token = hash(token);
        self.api.contains(&token) || self.admin.contains(&token)
    }
}

fn hash(key: &str) -> blake3::Hash {
    blake3::hash(key.trim().as_bytes())
}

pub(in crate::http) async fn guard(State(app): AppState, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_open = [Method::GET, Method::HEAD].contains(request.method())
        && (HEALTH_CHECKS.contains(&path) || playground::has_path(path));
    if !app.keys.guard_all_routes()
        || is_open
        || bearer_token(request.headers()).is_some_and(|token| app.keys.include(token))
    {
        return next.run(request).await;
    }
    refuse(request.uri(), ErrorKind::Unauthorized.because("send the API key as `Authorization: Bearer KEY`"))
}

/// Proof that the caller has an admin key.
pub(in crate::http) struct Operator;

impl FromRequestParts<Arc<App>> for Operator {
    type Rejection = OpenAiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, OpenAiError> {
        if app.keys.admin.is_empty() {
            return Err(ErrorKind::Forbidden.because("this route is off. Start with --admin-key").into());
        }
        if bearer_token(&parts.headers).is_some_and(|token| app.keys.admin.contains(&hash(token))) {
            return Ok(Self);
        }
        Err(ErrorKind::Unauthorized.because("send the admin key as `Authorization: Bearer KEY`").into())
    }
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let value = std::str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?;
    let (scheme, token) = value.split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}
