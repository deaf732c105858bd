//! What every other module shares. It imports none of them.

pub mod error;
pub mod identity;
pub mod options;
pub mod proto;
pub mod stats;
pub mod tenant;

/// Increases with arrival, so it is also a request's age.
pub type RequestId = u64;
pub type AdapterHandle = u64;
/// One bit for each token that may come next.
pub type TokenBitmask = Vec<u8>;

#[derive(Clone, PartialEq)]
pub struct AdapterName {
    pub id: String,
    pub source: String,
}
