//! An adapter's own tokenizer, chat templates and stop tokens, laid over the base model's.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, bail};
use lru::LruCache;
use serde_json::{Map, Value};

use super::{Lexicon, TextModel, TextSettings, parse_json};

/// A tokenizer takes tens of megabytes. One that was dropped is read again when it is needed.
const CACHED: NonZeroUsize = NonZeroUsize::new(16).unwrap();
/// From these, transformers would build a tokenizer that only it can build.
const SLOW_VOCABULARIES: [&str; 5] =
    ["tokenizer.model", "sentencepiece.bpe.model", "spiece.model", "vocab.json", "vocab.txt"];

/// All that is needed to make an adapter's text model again.
#[derive(Clone)]
pub struct OwnText {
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

/// Its methods read files and may be slow: keep them off the runtime.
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
    pub fn read_own(&self, folder: &Path, logit_count: usize) -> Result<Option<OwnText>> {
        let file = folder.join("tokenizer.json");
        let tokenizer = read_if_present(&file)?.map(|bytes| (blake3::hash(&bytes), file));
        let lexicon = self.lexicon(tokenizer.as_ref())?;
        let mut config = read_object(folder, "special_tokens_map.json")?;
        config.extend(read_object(folder, "tokenizer_config.json")?);
        if tokenizer.is_none() {
            self.check_base_tokenizer_fits(folder, &config, logit_count)?;
        }

        let mut settings = TextSettings::clone(&self.base.settings);
        settings.special_tokens.extend(special_tokens(&config));
        let templates = read_templates(folder, &config)?;
        if !templates.is_empty() {
            settings.chat_templates = templates.into_iter().collect();
        }
        settings.eos_token_ids = self.end_tokens(folder, &settings, &lexicon)?;
        if tokenizer.is_none() && settings == *self.base.settings && logit_count == self.base.logit_count {
            return Ok(None);
        }
        let identity = (tokenizer.as_ref().map(|(digest, _)| digest.to_string()), &settings, logit_count);
        let key = blake3::hash(&serde_json::to_vec(&identity)?);
        Ok(Some(OwnText { key, tokenizer, settings: Arc::new(settings), logit_count }))
    }

    pub fn model(&self, own: &OwnText) -> Result<Arc<TextModel>> {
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

    fn check_base_tokenizer_fits(
        &self,
        folder: &Path,
        config: &Map<String, Value>,
        logit_count: usize,
    ) -> Result<()> {
        let tokenizer = &self.base.lexicon.tokenizer;
        let listed = read_object(folder, "added_tokens.json")?;
        let decoder = config.get("added_tokens_decoder").and_then(Value::as_object);
        let decoded = decoder.into_iter().flatten().filter_map(|(_, token)| token["content"].as_str());
        let adds =
            listed.keys().map(String::as_str).chain(decoded).any(|it| tokenizer.token_to_id(it).is_none());
        let has_vocabulary = SLOW_VOCABULARIES.iter().any(|name| folder.join(name).exists());
        if adds || (has_vocabulary && logit_count > self.base.logit_count) {
            bail!(
                "it has tokens of its own but no tokenizer.json. Load its tokenizer with AutoTokenizer, \
                 and save it there again"
            );
        }
        Ok(())
    }

    /// Its generation config's, or else the base's; and its tokenizer's, if training changed that.
    fn end_tokens(&self, folder: &Path, settings: &TextSettings, own: &Lexicon) -> Result<Vec<u32>> {
        let base = &self.base;
        let same_token = |&id: &u32| match base.lexicon.tokenizer.id_to_token(id) {
            Some(piece) => own.tokenizer.token_to_id(&piece),
            None => Some(id),
        };
        let mut ids = match read_object(folder, "generation_config.json")?.remove("eos_token_id") {
            None | Some(Value::Null) => base.settings.eos_token_ids.iter().filter_map(same_token).collect(),
            Some(stated) => {
                let listed = if stated.is_array() { stated } else { Value::Array(vec![stated]) };
                serde_json::from_value::<Vec<u32>>(listed)
                    .context("its eos_token_id is no list of token ids")?
            }
        };
        let token = settings.special_tokens.get("eos_token");
        if token != base.settings.special_tokens.get("eos_token") {
            let id = token.and_then(Value::as_str).and_then(|token| own.tokenizer.token_to_id(token));
            ids.extend(id.filter(|id| !ids.contains(id)));
        }
        Ok(ids)
    }
}

fn special_tokens(config: &Map<String, Value>) -> impl Iterator<Item = (String, Value)> {
    config.iter().filter(|(name, _)| name.ends_with("_token")).filter_map(|(name, token)| {
        Some((name.clone(), token.as_str().or_else(|| token["content"].as_str())?.into()))
    })
}

/// As in transformers, template files replace those in the tokenizer's config.
fn read_templates(folder: &Path, config: &Map<String, Value>) -> Result<Vec<(String, String)>> {
    let mut files = vec![("default".to_owned(), folder.join("chat_template.jinja"))];
    for entry in std::fs::read_dir(folder.join("additional_chat_templates")).into_iter().flatten() {
        let file = entry?.path();
        files.extend(file.file_stem().map(|name| (name.to_string_lossy().into_owned(), file.clone())));
    }
    let mut templates = Vec::new();
    for (name, file) in files {
        if let Some(bytes) = read_if_present(&file)? {
            let source =
                String::from_utf8(bytes).with_context(|| format!("its {name} chat template is not UTF-8"))?;
            // Python reads text files with universal newlines.
            templates.push((name, source.trim_start_matches('\u{feff}').replace("\r\n", "\n")));
        }
    }
    if templates.is_empty() {
        let processor = read_object(folder, "chat_template.json")?;
        let named =
            |entry: &Value| Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into()));
        match config.get("chat_template").filter(|it| !it.is_null()).or(processor.get("chat_template")) {
            Some(Value::String(source)) => templates.push(("default".into(), source.clone())),
            Some(Value::Array(entries)) => templates.extend(entries.iter().filter_map(named)),
            _ => {}
        }
    }
    Ok(templates)
}

fn read_object(folder: &Path, name: &str) -> Result<Map<String, Value>> {
    let Some(bytes) = read_if_present(&folder.join(name))? else { return Ok(Map::new()) };
    parse_json(&bytes).with_context(|| format!("its {name} is no JSON object. Save it again"))
}

fn read_if_present(file: &Path) -> Result<Option<Vec<u8>>> {
    match std::fs::read(file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        read => Ok(Some(read.with_context(|| format!("cannot read its {:?}", file.file_name()))?)),
    }
}
