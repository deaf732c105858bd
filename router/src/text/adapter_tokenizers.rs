//! The text models of adapters that bring a tokenizer, chat templates or stop tokens of their own.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::Result;
use lru::LruCache;

use super::{Lexicon, TextModel, TextSettings};
use crate::types::proto::AdapterText;

/// A tokenizer takes tens of megabytes. One that was dropped is read again when it is needed.
const CACHED: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// All that is needed to make an adapter's text model again.
#[derive(Clone)]
pub struct AdapterTokenizer {
    key: blake3::Hash,
    tokenizer: Option<(blake3::Hash, PathBuf)>,
    settings: Arc<TextSettings>,
    logit_count: usize,
}

/// Shares values by digest. Of several callers who miss at once, one makes the value.
struct Shared<T>(Mutex<LruCache<blake3::Hash, Arc<Slot<T>>>>);
type Slot<T> = OnceLock<Result<Arc<T>, String>>;

impl<T> Shared<T> {
    fn new() -> Self {
        Self(Mutex::new(LruCache::new(CACHED)))
    }

    fn get(&self, key: blake3::Hash, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let table = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let cell = table().get_or_insert(key, Arc::default).clone();
        let made = cell.get_or_init(|| make().map(Arc::new).map_err(|error| format!("{error:#}")));
        made.clone().map_err(|cause| {
            table().pop(&key);
            anyhow::Error::msg(cause)
        })
    }
}

pub struct TextModels {
    pub base: Arc<TextModel>,
    lexicons: Shared<Lexicon>,
    models: Shared<TextModel>,
}

impl TextModels {
    pub fn new(base: TextModel) -> Self {
        Self { base: Arc::new(base), lexicons: Shared::new(), models: Shared::new() }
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
        self.models.0.lock().unwrap_or_else(PoisonError::into_inner).get(&own.key)?.get()?.clone().ok()
    }

    /// It may read a file: keep it off the runtime.
    pub fn model(&self, own: &AdapterTokenizer) -> Result<Arc<TextModel>> {
        let make =
            || TextModel::new(self.lexicon(own.tokenizer.as_ref())?, own.settings.clone(), own.logit_count);
        self.models.get(own.key, make)
    }

    fn lexicon(&self, tokenizer: Option<&(blake3::Hash, PathBuf)>) -> Result<Arc<Lexicon>> {
        match tokenizer {
            Some((digest, file)) => self.lexicons.get(*digest, || Lexicon::load(file)),
            None => Ok(self.base.lexicon.clone()),
        }
    }
}
