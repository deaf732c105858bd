//! Between text and tokens, in both directions.

mod adapter_tokenizers;
mod chat;
mod detokenizer;
mod entities;
mod framing;
mod grammar;
mod images;
mod long_texts;
mod pooling_input;
mod reply;
mod stop_sequences;
mod token_rules;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenizers::{Encoding, Tokenizer};

pub use self::adapter_tokenizers::{AdapterTokenizer, TextModels};
pub use self::chat::{CALL_ID_LENGTH, ChatTemplates, Conversation, Tools};
pub use self::detokenizer::Detokenizer;
pub use self::entities::{Entity, find_entities};
use self::framing::Framing;
pub use self::framing::PoolingPrompt;
use self::grammar::GrammarCompiler;
pub use self::grammar::{COMPILER_STACK_BYTES, Constraint, Grammar, GrammarSource, Shape};
pub use self::images::{ImageContent, ImageList, ImageSource, ONLY_TEXT, has_markdown_image};
use self::pooling_input::PoolingSettings;
pub use self::pooling_input::{InputOptions, Instruction, PoolingEncoder};
pub use self::reply::{CallChoice, Function, ReplyPart, ReplyRules, StoppingParser};
pub use self::stop_sequences::{Scan, StopMatcher};
pub use self::vocabulary::Vocabulary;
use crate::types::error::{ErrorKind, RequestError, Result};

/// A tokenizer, which many adapters may share.
struct Lexicon {
    tokenizer: Tokenizer,
    vocabulary: Arc<Vocabulary>,
}

impl Lexicon {
    fn load(file: &Path) -> anyhow::Result<Self> {
        let context = "its tokenizer.json cannot be loaded. Save the tokenizer again";
        // A shard wrote the file. `parse` spares this crate the compiling of the library's large deserialisers.
        let text = std::fs::read_to_string(file).context(context)?;
        let mut tokenizer = text.parse::<Tokenizer>().map_err(|error| anyhow!(error)).context(context)?;
        // Trainers leave these set.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        // The vocabulary is a table by id, which a stray id would make huge.
        let (highest, count) =
            (tokenizer.get_vocab(true).into_values().max(), tokenizer.get_vocab_size(true));
        ensure!((highest.unwrap_or(0) as usize) < 2 * count + 65536, "{context}: its ids are far apart");
        Ok(Self { vocabulary: Arc::new(Vocabulary::new(&tokenizer)), tokenizer })
    }
}

/// A model's tokenizer and all that goes with it. Its methods may be slow: keep them off the runtime.
pub struct TextModel {
    lexicon: Arc<Lexicon>,
    settings: Arc<TextSettings>,
    pub templates: ChatTemplates,
    /// The model's vocabulary size, which may differ from the tokenizer's.
    pub logit_count: usize,
    /// Large, and never needed by many servers.
    grammars: OnceLock<Result<GrammarCompiler>>,
}

#[derive(Clone, PartialEq, Deserialize)]
struct TextSettings {
    eos_token_ids: Vec<u32>,
    #[serde(default)]
    special_tokens: serde_json::Map<String, serde_json::Value>,
    #[serde(default)]
    chat_templates: BTreeMap<String, String>,
    framing: Framing,
    pooling_input: Option<PoolingSettings>,
}

impl TextModel {
    /// From the folder that a shard exported.
    pub fn load(folder: &Path, logit_count: usize) -> anyhow::Result<Self> {
        let context = "the model cannot be used";
        let settings =
            parse_json(&std::fs::read(folder.join("text.json")).context(context)?).context(context)?;
        let lexicon = Lexicon::load(&folder.join("tokenizer.json")).context(context)?;
        Self::new(Arc::new(lexicon), Arc::new(settings), logit_count)
    }

    fn new(lexicon: Arc<Lexicon>, settings: Arc<TextSettings>, logit_count: usize) -> anyhow::Result<Self> {
        let templates = ChatTemplates::new(settings.chat_templates.clone(), settings.special_tokens.clone())?;
        Ok(Self { lexicon, settings, templates, logit_count, grammars: OnceLock::new() })
    }

    pub fn vocabulary(&self) -> Arc<Vocabulary> {
        self.lexicon.vocabulary.clone()
    }

    pub fn eos_token_ids(&self) -> &[u32] {
        &self.settings.eos_token_ids
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding =
            self.lexicon.tokenizer.encode_fast(text, add_special_tokens).map_err(tokenizer_failure)?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Offsets count characters.
    pub fn encode_with_offsets(&self, text: &str, add_special_tokens: bool) -> Result<Encoding> {
        self.lexicon.tokenizer.encode_char_offsets(text, add_special_tokens).map_err(tokenizer_failure)
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.lexicon.tokenizer.decode(tokens, false).map_err(tokenizer_failure)
    }

    /// The token as the vocabulary spells it.
    pub fn piece(&self, token: u32) -> String {
        self.lexicon.tokenizer.id_to_token(token).unwrap_or_default()
    }

    pub fn compile(&self, source: &GrammarSource) -> Result<Grammar> {
        let compiler =
            || GrammarCompiler::new(&self.lexicon.vocabulary, self.logit_count, self.eos_token_ids());
        self.grammars
            .get_or_init(compiler)
            .as_ref()
            .map_err(Clone::clone)?
            .compile(source, &self.lexicon.vocabulary)
    }
}

/// For users' files, which may begin with a byte-order mark.
pub fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
}

fn tokenizer_failure(error: tokenizers::Error) -> RequestError {
    ErrorKind::Validation.because(format!("the model's tokenizer cannot read the input: {error}"))
}
