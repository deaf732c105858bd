//! The messages and clients of the shards and the store.

use std::ops::Range;
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tonic::transport::Endpoint;

tonic::include_proto!("graft.v1");

impl Task {
    /// As in vLLM.
    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Classify => "classify",
            Self::EmbedTokens => "token_embed",
            Self::ClassifyTokens => "token_classify",
        }
    }

    pub fn is_per_token(self) -> bool {
        matches!(self, Self::EmbedTokens | Self::ClassifyTokens)
    }
}

impl ImageSpan {
    pub fn positions(&self) -> Range<usize> {
        self.start as usize..(self.start + self.length) as usize
    }

    pub fn cache_key(&self) -> &str {
        self.image.as_ref().map_or("", |image| &image.cache_key)
    }
}

/// For the notes that outlive a router.
impl Serialize for StoredAdapter {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.digest, &self.folder).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for StoredAdapter {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(|(digest, folder)| Self { digest, folder })
    }
}

pub fn unix_endpoint(socket: &Path) -> anyhow::Result<Endpoint> {
    Endpoint::from_shared(format!("unix:{}", socket.display()))
        .with_context(|| format!("{} is not a socket's path", socket.display()))
}

/// Whether the process behind a call is gone, as opposed to having answered with an error.
pub fn is_broken_connection(status: &tonic::Status) -> bool {
    std::error::Error::source(status).is_some()
}
