//! Who may call: a key for all but health checks and the playground, the admin key for admin routes.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, header};
use axum::middleware::Next;
use axum::response::Response;

use super::tenants::{KeyHolder, Tenants};
use crate::http::errors::{OpenAiError, refuse};
use crate::http::{App, AppState, playground};
use crate::launcher::Notes;
use crate::telemetry::Report;
use crate::types::error::{ErrorKind, Result};
use crate::types::identity::Identity;
use crate::types::options::{OpenAdmin, Options};

const HEALTH_CHECKS: [&str; 4] = ["/", "/health", "/ping", "/ready"];
/// The first shows other tenants' names, and the second runs the model outside any limit.
const NOT_FOR_TENANTS: [&str; 2] = ["/metrics", "/startup"];

/// Hashes, which blake3 compares in constant time whatever the keys' lengths.
pub struct Keys {
    api: Vec<blake3::Hash>,
    admin: Vec<blake3::Hash>,
    tenants: Option<Tenants>,
    open_admin: Option<OpenAdmin>,
}

impl Keys {
    pub fn new(options: &Options, notes: &Notes) -> anyhow::Result<Self> {
        let hashes = |keys: &[String]| keys.iter().map(|key| hash(key)).collect();
        Ok(Self {
            api: hashes(&options.api_keys),
            admin: hashes(&options.admin_keys),
            tenants: options.tenants_file.clone().map(|path| Tenants::follow(path, notes)).transpose()?,
            open_admin: options.open_admin,
        })
    }

    pub fn guard_all_routes(&self) -> bool {
        !self.api.is_empty() || self.tenants.is_some()
    }

    pub fn include(&self, token: &str) -> bool {
        self.holder_of(token).is_some()
    }

    /// The operator's keys are numbered in the order in which they were given.
    fn holder_of(&self, token: &str) -> Option<KeyHolder> {
        let hashed = hash(token);
        let own = [("api", &self.api), ("admin", &self.admin)].into_iter().find_map(|(kind, keys)| {
            let name = format!("{kind}-key-{}", keys.iter().position(|key| *key == hashed)? + 1);
            Some(KeyHolder { identity: Identity::named(name.into()).with_secret(token), metrics_only: false })
        });
        own.or_else(|| self.tenants.as_ref()?.holder_of(token))
    }

    fn identify(&self, request: &Request) -> Result<Identity> {
        let path = request.uri().path();
        let is_open = [Method::GET, Method::HEAD].contains(request.method())
            && (HEALTH_CHECKS.contains(&path) || playground::has_path(path));
        // Any other secret, such as a token for the Hub, parts the prefix cache too.
        let others = sent_keys(request.headers()).filter(|key| !self.include(key));
        let Some(holder) = sent_keys(request.headers()).find_map(|key| self.holder_of(key)) else {
            if self.guard_all_routes() && !is_open {
                return Err(
                    ErrorKind::Unauthorized.because("send the API key as `Authorization: Bearer KEY`")
                );
            }
            return Ok(others.fold(Identity::default(), Identity::with_secret));
        };
        let complaint = match holder.metrics_only {
            true if !is_open && path != "/metrics" => "this key may only read /metrics",
            false if holder.identity.tenant.is_some() && NOT_FOR_TENANTS.contains(&path) => {
                "a tenant's key does not open this route. For metrics, use a key with `metrics_only`"
            }
            _ => return Ok(others.fold(holder.identity, Identity::with_secret)),
        };
        Err(ErrorKind::Forbidden.because(complaint))
    }
}

fn hash(key: &str) -> blake3::Hash {
    blake3::hash(key.trim().as_bytes())
}

/// Refuses a caller, or gives the request its [`Identity`].
pub(in crate::http) async fn guard(State(app): AppState, mut request: Request, next: Next) -> Response {
    let identity = match app.keys.identify(&request) {
        Ok(identity) => identity,
        Err(error) => return refuse(request.uri(), error),
    };
    if let Some(report) = request.extensions().get::<Report>() {
        report.note_caller(identity.name.clone());
    }
    request.extensions_mut().insert(identity);
    next.run(request).await
}

/// Proof that the caller may use the admin routes.
pub(in crate::http) struct Operator {
    /// Whether it may name only the adapters that any request may.
    pub is_confined: bool,
}

impl FromRequestParts<Arc<App>> for Operator {
    type Rejection = OpenAiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, OpenAiError> {
        if bearer_token(&parts.headers).is_some_and(|token| app.keys.admin.contains(&hash(token))) {
            return Ok(Self { is_confined: false });
        }
        let refusal = match app.keys.open_admin {
            // Any page that a browser on this machine shows could otherwise call loopback.
            Some(_) if parts.headers.contains_key(header::ORIGIN) => {
                ErrorKind::Forbidden.because("--open-admin does not apply to web pages. Send the admin key")
            }
            Some(scope) => return Ok(Self { is_confined: scope == OpenAdmin::Confined }),
            None if app.keys.admin.is_empty() => {
                ErrorKind::Forbidden.because("this route is off. Start with --admin-key or --open-admin")
            }
            None => ErrorKind::Unauthorized.because("send the admin key as `Authorization: Bearer KEY`"),
        };
        Err(refusal.into())
    }
}

pub fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let value = std::str::from_utf8(headers.get(header::AUTHORIZATION)?.as_bytes()).ok()?;
    let (scheme, token) = value.split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}

/// Anthropic's clients send theirs in a header of its own.
pub fn sent_keys(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let own = headers.get("x-api-key").and_then(|value| std::str::from_utf8(value.as_bytes()).ok());
    bearer_token(headers).into_iter().chain(own.filter(|key| !key.is_empty()))
}
