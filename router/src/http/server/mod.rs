//! What every request passes before its route: connection, CORS, report, key and body.

pub mod body;
pub mod caller;
pub mod connections;
pub mod cors;
pub mod keys;
pub mod reports;
mod tenants;
