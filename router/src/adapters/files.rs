//! What the shards read to make one adapter: one stored folder, or several and how to merge them.

use crate::types::proto::prepare_adapter_request::Files as Request;
use crate::types::proto::{Merge, StoredAdapter};

#[derive(Clone, Debug)]
pub struct Files {
    /// The adapter's identity: in the residency, in the prefix cache and in replies.
    pub digest: String,
    /// Never empty.
    pub parts: Vec<StoredAdapter>,
    merge: Option<Merge>,
}

impl Files {
    pub fn single(stored: StoredAdapter) -> Self {
        Self { digest: stored.digest.clone(), parts: vec![stored], merge: None }
    }

    /// `recipe` has all but the folders.
    pub fn merged(parts: Vec<StoredAdapter>, recipe: Merge) -> Self {
        let digests: Vec<_> = parts.iter().map(|part| &part.digest).collect();
        let Merge { weights, strategy, density, majority_sign_method, .. } = &recipe;
        let identity = serde_json::json!([digests, weights, strategy, density, majority_sign_method]);
        let digest = blake3::hash(identity.to_string().as_bytes()).to_string();
        let folders = parts.iter().map(|part| part.folder.clone()).collect();
        Self { digest, parts, merge: Some(Merge { folders, ..recipe }) }
    }

    pub fn to_request(&self) -> Request {
        self.merge.clone().map_or_else(|| Request::Folder(self.parts[0].folder.clone()), Request::Merge)
    }
}
