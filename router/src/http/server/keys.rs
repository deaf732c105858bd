//! Who may call: the API key for all but health checks and the playground, the admin key for admin routes.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::Response;

use crate::http::errors::{OpenAiError, refuse};
use crate::http::{App, AppState, playground};
use crate::telemetry::Report;
use crate::types::error::ErrorKind;
use crate::types::identity::{CallerName, Identity};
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
        self.name_of(token).is_some()
    }

    /// Keys are numbered in the order in which the operator gave them.
    fn name_of(&self, token: &str) -> Option<CallerName> {
        let token = hash(token);
        [("api", &self.api), ("admin", &self.admin)].into_iter().find_map(|(kind, keys)| {
            Some(format!("{kind}-key-{}", keys.iter().position(|key| *key == token)? + 1).into())
        })
    }
}

fn hash(key: &str) -> blake3::Hash {
    blake3::hash(key.trim().as_bytes())
}

/// Refuses a caller, or gives the request its [`Identity`].
pub(in crate::http) async fn guard(State(app): AppState, mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_open = [Method::GET, Method::HEAD].contains(request.method())
        && (HEALTH_CHECKS.contains(&path) || playground::has_path(path));
    let token = bearer_token(request.headers());
    let name = token.and_then(|token| app.keys.name_of(token));
    if app.keys.guard_all_routes() && !is_open && name.is_none() {
        let cause = "send the API key as `Authorization: Bearer KEY`";
        return refuse(request.uri(), ErrorKind::Unauthorized.because(cause));
    }
    let identity =
        token.into_iter().fold(name.map(Identity::named).unwrap_or_default(), Identity::with_secret);
    if let Some(report) = request.extensions().get::<Report>() {
        report.note_caller(identity.name.clone());
    }
    request.extensions_mut().insert(identity);
    next.run(request).await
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
