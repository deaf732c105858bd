//! Structured output: llguidance turns a schema or a pattern into the tokens allowed at each step.

use std::sync::Arc;

use anyhow::ensure;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value};

use super::schema::{MAX_SOURCE_BYTES, prepare_schema, schema_bytes};
use super::{CallRules, Function, Vocabulary};
use crate::error::{ErrorKind, RequestError, Result, invalid};
use crate::scheduler::Mask;

/// Each sequence has its own copy of the grammar, of some twenty times its source's size.
const MAX_COPIES: usize = 128;
const MAX_COPIED_BYTES: usize = 2 << 20;
/// Several times what the deepest schema that is allowed needs. Only touched pages cost memory.
pub const COMPILER_STACK_BYTES: usize = 128 << 20;

pub enum Constraint {
    JsonSchema(Map<String, Value>),
    Regex(String),
    ToolCalls(CallRules),
}

pub struct GrammarCompiler(ParserFactory);

/// One sequence's position in a grammar.
pub struct Grammar {
    matcher: Matcher,
    pub first_mask: Mask,
}

impl GrammarCompiler {
    pub fn new(vocabulary: &Vocabulary, logit_count: usize, end_tokens: &[u32]) -> Result<Self> {
        let end_tokens: Vec<u32> =
            end_tokens.iter().copied().filter(|&id| (id as usize) < logit_count).collect();
        let Some(&first_end_token) = end_tokens.first() else {
            let cause = "structured output needs an end-of-sequence token, and this model has none";
            return Err(ErrorKind::Unservable.because(cause));
        };
        let spell = |id: u32| {
            // These never appear in the output, so they must not match a grammar's text.
            let is_control = vocabulary.is_special(id) || end_tokens.contains(&id);
            let marker: &[u8] = if is_control { &[TokTrie::SPECIAL_TOKEN_MARKER] } else { &[] };
            [marker, vocabulary.bytes(id)].concat()
        };
        let words: Vec<Vec<u8>> = (0..logit_count as u32).map(spell).collect();
        let trie = TokTrie::from(&TokRxInfo::new(logit_count as u32, first_end_token), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&end_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| {
            ErrorKind::Unservable.because(format!("no grammar fits this tokenizer: {error}"))
        })?;
        // Verbose errors would quote the whole grammar and the output so far.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, constraint: Constraint, vocabulary: &Vocabulary) -> Result<Grammar> {
        let compile = |source: anyhow::Result<TopLevelGrammar>| {
            let mut matcher = Matcher::new(self.0.create_parser(source?));
            let first_mask = next_mask(&mut matcher)?;
            Ok(Grammar { matcher, first_mask })
        };
        compile(constraint.to_source(vocabulary)).map_err(|error| {
            // The error quotes the grammar of all the tools, which the caller never wrote.
            if let Constraint::ToolCalls(rules) = &constraint {
                for Function { index, parameters, .. } in &rules.functions {
                    if let Err(error) = compile(schema_source(parameters)) {
                        return unenforceable(&format!("tools[{index}].function.parameters"), &error);
                    }
                }
            }
            unenforceable(constraint.field(), &error)
        })
    }
}

fn unenforceable(field: &str, error: &anyhow::Error) -> RequestError {
    let mut cause = brief(error);
    if let Some((_, rest)) = cause.split_once("Unimplemented keys: [") {
        cause = rest.split(']').next().unwrap_or(rest).replace('"', "");
    } else if cause.contains("coerce_one_of") {
        cause = "oneOf, where its choices may overlap. Use anyOf".into();
    }
    ErrorKind::Unservable.in_field(field, format!("cannot be enforced: {cause}"))
}

fn schema_source(schema: &Map<String, Value>) -> anyhow::Result<TopLevelGrammar> {
    prepare_schema(schema.clone()).map(TopLevelGrammar::from_json_schema)
}

impl Constraint {
    pub fn field(&self) -> &'static str {
        if matches!(self, Self::ToolCalls(_)) { "tools" } else { "response_format" }
    }

    pub fn check_copies(&self, sequences: usize) -> Result<()> {
        let bytes: usize = match self {
            Self::JsonSchema(schema) => schema_bytes(schema),
            Self::Regex(pattern) => pattern.len(),
            Self::ToolCalls(rules) => rules.functions.iter().map(|it| schema_bytes(&it.parameters)).sum(),
        };
        let most = (MAX_COPIED_BYTES / bytes.max(1)).clamp(1, MAX_COPIES);
        if sequences <= most {
            return Ok(());
        }
        let complaint = format!(
            "may apply to at most {most} sequences at its size, but the request has {sequences}. \
             Send fewer prompts or choices at once"
        );
        Err(invalid(self.field(), complaint))
    }

    fn to_source(&self, vocabulary: &Vocabulary) -> anyhow::Result<TopLevelGrammar> {
        Ok(match self {
            Self::JsonSchema(schema) => schema_source(schema)?,
            Self::Regex(pattern) => {
                ensure!(
                    pattern.len() <= MAX_SOURCE_BYTES,
                    "a pattern may have at most {MAX_SOURCE_BYTES} bytes"
                );
                TopLevelGrammar::from_regex(pattern)
            }
            Self::ToolCalls(rules) => TopLevelGrammar::from_lark(rules.to_lark(vocabulary)?),
        })
    }
}

impl Grammar {
    /// A copy that shares no lock with this one.
    pub fn fork(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), first_mask: self.first_mask.clone() }
    }

    pub fn mask_after(&mut self, token: u32) -> Result<Mask, String> {
        let mask = self.matcher.consume_token(token).and_then(|()| next_mask(&mut self.matcher));
        mask.map_err(|error| brief(&error))
    }
}

fn next_mask(matcher: &mut Matcher) -> anyhow::Result<Mask> {
    Ok(matcher.compute_mask_or_eos()?.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect())
}

fn brief(error: &anyhow::Error) -> String {
    // llguidance turns its own panics into errors, with a backtrace that means nothing to a caller.
    if error.to_string().contains("<backtrace>") {
        return "llguidance failed on it. Check the type of each keyword's value".into();
    }
    let message =
        error.to_string().replace("<non-verbose/>", "").replace("NoExtensionBias", "no token fits it");
    message.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(400).collect()
}
