//! The text models of adapters that bring a tokenizer, chat templates or stop tokens of their own.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use moka::policy::EvictionPolicy;
use moka::sync::Cache;

use super::{Lexicon, TextModel, TextSettings};
use crate::types::proto::AdapterText;

/// A tokenizer takes tens of megabytes. One that was dropped is read again when it is needed.
const CACHED: u64 = 16;

/// All that is needed to make an adapter's text model again.
#[derive(Clone)]
pub struct AdapterTokenizer {
    key: blake3::Hash,
    tokenizer: Option<(blake3::Hash, PathBuf)>,
    settings: Arc<TextSettings>,
    logit_count: usize,
}

impl AdapterTokenizer {
    /// `None` if the adapter has the base model's.
    pub fn file(&self) -> Option<&Path> {
        self.tokenizer.as_ref().map(|(_, file)| file.as_path())
    }
}

type ByDigest<T> = Cache<blake3::Hash, Arc<T>>;

fn new_cache<T: Send + Sync + 'static>() -> ByDigest<T> {
    Cache::builder().max_capacity(CACHED).eviction_policy(EvictionPolicy::lru()).build()
}

/// Of several callers who miss at once, one makes the value.
fn get_or_make<T: Send + Sync + 'static>(
    cache: &ByDigest<T>,
    key: blake3::Hash,
    make: impl FnOnce() -> Result<T>,
) -> Result<Arc<T>> {
    let value = cache.try_get_with(key, || make().map(Arc::new)).map_err(|error| anyhow!("{error:#}"));
    // moka would otherwise evict only after some more calls.
    cache.run_pending_tasks();
    value
}

pub struct TextModels {
    pub base: Arc<TextModel>,
    lexicons: ByDigest<Lexicon>,
    models: ByDigest<TextModel>,
}

impl TextModels {
    pub fn new(base: TextModel) -> Self {
        Self { base: Arc::new(base), lexicons: new_cache(), models: new_cache() }
    }

    /// `None` if the adapter reads and writes text just as the base model does.
    pub fn own(&self, text: AdapterText, logit_count: usize) -> Result<Option<AdapterTokenizer>> {
        let AdapterText { settings: stated, tokenizer_file, tokenizer_digest } = text;
        let settings: TextSettings = serde_json::from_str(&stated)?;
        let tokenizer = (!tokenizer_file.is_empty())
            .then(|| (blake3::hash(tokenizer_digest.as_bytes()), tokenizer_file.into()));
        if tokenizer.is_none() && settings == *self.base.settings && logit_count == self.base.logit_count {
            return Ok(None);
        }
        let key = blake3::hash(format!("{logit_count} {tokenizer_digest} {stated}").as_bytes());
        Ok(Some(AdapterTokenizer { key, tokenizer, settings: Arc::new(settings), logit_count }))
    }

    pub fn cached(&self, own: &AdapterTokenizer) -> Option<Arc<TextModel>> {
        self.models.get(&own.key)
    }

    /// It may read a file: keep it off the runtime.
    pub fn model(&self, own: &AdapterTokenizer) -> Result<Arc<TextModel>> {
        let make =
            || TextModel::new(self.lexicon(own.tokenizer.as_ref())?, own.settings.clone(), own.logit_count);
        get_or_make(&self.models, own.key, make)
    }

    fn lexicon(&self, tokenizer: Option<&(blake3::Hash, PathBuf)>) -> Result<Arc<Lexicon>> {
        match tokenizer {
            Some((digest, file)) => get_or_make(&self.lexicons, *digest, || Lexicon::load(file)),
            None => Ok(self.base.lexicon.clone()),
        }
    }
}
