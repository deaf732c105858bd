//! Who is calling. It goes with a request to admission, the prefix cache, the log and the metrics.

use std::sync::Arc;

use super::tenant::Tenant;

/// A tenant, or which of the server's keys was sent. It never holds a caller's text, so it is safe as a label.
pub type CallerName = Arc<str>;

#[derive(Clone)]
pub struct Identity {
    pub name: CallerName,
    pub tenant: Option<Arc<Tenant>>,
    /// A hash of all that the caller has sent to prove who it is.
    secrets: blake3::Hash,
}

impl Default for Identity {
    fn default() -> Self {
        Self::named("anonymous".into())
    }
}

impl Identity {
    pub fn named(name: CallerName) -> Self {
        Self { name, tenant: None, secrets: blake3::hash(b"") }
    }

    /// All of a tenant's keys share its prefix cache.
    pub fn of_tenant(name: CallerName, tenant: Arc<Tenant>) -> Self {
        Self {
            secrets: blake3::derive_key("graft tenant", name.as_bytes()).into(),
            name,
            tenant: Some(tenant),
        }
    }

    pub fn may_use(&self, adapter: &str) -> bool {
        self.tenant.as_ref().is_none_or(|tenant| tenant.may_use(adapter))
    }

    pub fn with_secret(self, secret: &str) -> Self {
        Self { secrets: blake3::keyed_hash(self.secrets.as_bytes(), secret.as_bytes()), ..self }
    }

    /// A hit in the prefix cache shows in a reply's timing, so callers with different secrets share none.
    pub fn cache_salt(&self, chosen: &str) -> String {
        format!("{}{chosen}", self.secrets)
    }
}
