//! Structured output: llguidance turns a schema or a pattern into the tokens allowed at each step.

use std::sync::Arc;

use anyhow::ensure;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value, json};

use super::{CallRules, Vocabulary};
use crate::error::{ErrorKind, Result};
use crate::scheduler::Mask;

const MAX_SOURCE_BYTES: usize = 256 << 10;
/// llguidance follows `$ref` by recursion, so a long enough chain would overflow any stack.
const MAX_SCHEMA_OBJECTS: usize = 5000;
/// Several times what the deepest schema within those limits needs. Only touched pages cost memory.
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
        let field = if matches!(constraint, Constraint::ToolCalls(_)) { "tools" } else { "response_format" };
        let compile = || {
            let mut matcher = Matcher::new(self.0.create_parser(constraint.into_source(vocabulary)?));
            let first_mask = next_mask(&mut matcher)?;
            Ok(Grammar { matcher, first_mask })
        };
        compile().map_err(|error| {
            ErrorKind::Unservable.in_field(field, format!("cannot be enforced: {}", brief(&error)))
        })
    }
}

impl Constraint {
    fn into_source(self, vocabulary: &Vocabulary) -> anyhow::Result<TopLevelGrammar> {
        Ok(match self {
            Self::JsonSchema(schema) => TopLevelGrammar::from_json_schema(prepare_schema(schema)?),
            Self::Regex(pattern) => {
                ensure!(
                    pattern.len() <= MAX_SOURCE_BYTES,
                    "a pattern may have at most {MAX_SOURCE_BYTES} bytes"
                );
                TopLevelGrammar::from_regex(&pattern)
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
        mask.map_err(|error| format!("the output cannot continue within its grammar: {}", brief(&error)))
    }
}

fn next_mask(matcher: &mut Matcher) -> anyhow::Result<Mask> {
    Ok(matcher.compute_mask_or_eos()?.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect())
}

fn brief(error: &anyhow::Error) -> String {
    let message =
        error.to_string().replace("<non-verbose/>", "").replace("NoExtensionBias", "no token fits it");
    message.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(400).collect()
}

/// Checks a schema's size, and keeps its output on one line: where any amount of white space is
/// allowed, a model can write nothing else until its limit.
pub fn prepare_schema(mut schema: Map<String, Value>) -> anyhow::Result<Value> {
    ensure!(
        schema.values().map(count_objects).sum::<usize>() <= MAX_SCHEMA_OBJECTS
            && serde_json::to_vec(&schema)?.len() <= MAX_SOURCE_BYTES,
        "a schema may have at most {MAX_SCHEMA_OBJECTS} objects and {MAX_SOURCE_BYTES} bytes"
    );
    if let Value::Object(options) = schema.entry("x-guidance").or_insert(json!({})) {
        options.entry("whitespace_flexible").or_insert(json!(false));
        options.entry("item_separator").or_insert(json!(", ?"));
        options.entry("key_separator").or_insert(json!(": ?"));
    }
    Ok(Value::Object(schema))
}

fn count_objects(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(count_objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(count_objects).sum(),
        _ => 0,
    }
}
