//! Between text and tokens, in both directions.

mod detokenizer;
mod entities;
mod grammar;
mod python_json;
mod python_values;
mod stops;
mod template;
mod tool_calls;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, anyhow};
use serde::Deserialize;
use tokenizers::{Encoding, Tokenizer};

pub use self::detokenizer::Detokenizer;
pub use self::entities::{Entity, find_entities};
use self::grammar::GrammarCompiler;
pub use self::grammar::{COMPILER_STACK_BYTES, Constraint, Grammar};
pub use self::python_json::to_python_json;
pub use self::stops::StopMatcher;
pub use self::template::{ChatTemplates, Conversation};
pub use self::tool_calls::{CallFormat, CallParser, CallRules, Function, ReplyPart};
pub use self::vocabulary::Vocabulary;
use crate::error::{ErrorKind, RequestError, Result};

/// A model's tokenizer and all that goes with it. Its methods may be slow: keep them off the runtime.
pub struct TextModel {
    tokenizer: Tokenizer,
    pub vocabulary: Arc<Vocabulary>,
    pub templates: ChatTemplates,
    pub end_tokens: Vec<u32>,
    /// The model's vocabulary size, which may differ from the tokenizer's.
    pub logit_count: usize,
    /// Large, and never needed by many servers.
    grammars: OnceLock<Result<GrammarCompiler>>,
}

#[derive(Deserialize)]
struct TextSettings {
    eos_token_ids: Vec<u32>,
    #[serde(default)]
    special_tokens: serde_json::Map<String, serde_json::Value>,
    #[serde(default)]
    chat_templates: BTreeMap<String, String>,
}

impl TextModel {
    pub fn load(folder: &Path, logit_count: usize) -> anyhow::Result<Self> {
        let read = |name: &str| {
            std::fs::read(folder.join(name))
                .with_context(|| format!("cannot read {name} in {}", folder.display()))
        };
        let settings: TextSettings = serde_json::from_slice(&read("text.json")?).context("bad text.json")?;
        let tokenizer = Tokenizer::from_bytes(read("tokenizer.json")?)
            .map_err(|error| anyhow!("the model's tokenizer cannot be loaded: {error}"))?;
        Ok(Self {
            vocabulary: Arc::new(Vocabulary::new(&tokenizer)),
            tokenizer,
            templates: ChatTemplates::new(settings.chat_templates, settings.special_tokens)?,
            end_tokens: settings.eos_token_ids,
            logit_count,
            grammars: OnceLock::new(),
        })
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, add_special_tokens).map_err(tokenizer_failure)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Offsets count characters.
    pub fn encode_with_offsets(&self, text: &str, add_special_tokens: bool) -> Result<Encoding> {
        self.tokenizer.encode_char_offsets(text, add_special_tokens).map_err(tokenizer_failure)
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(tokenizer_failure)
    }

    /// The token as the vocabulary spells it.
    pub fn piece(&self, token: u32) -> String {
        self.tokenizer.id_to_token(token).unwrap_or_default()
    }

    pub fn compile(&self, constraint: Constraint) -> Result<Grammar> {
        let compiler = || GrammarCompiler::new(&self.vocabulary, self.logit_count, &self.end_tokens);
        self.grammars
            .get_or_init(compiler)
            .as_ref()
            .map_err(Clone::clone)?
            .compile(constraint, &self.vocabulary)
    }
}

fn tokenizer_failure(error: tokenizers::Error) -> RequestError {
    ErrorKind::Validation.because(format!("the model's tokenizer cannot read the input: {error}"))
}
