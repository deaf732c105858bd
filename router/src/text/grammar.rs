//! Structured output: llguidance turns a schema or a pattern into the tokens allowed at each step.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value, json};

use super::{CallRules, Vocabulary};
use crate::error::{ErrorKind, Result};
use crate::scheduler::Mask;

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
        let (field, source) = match constraint {
            Constraint::JsonSchema(schema) => {
                ("response_format", TopLevelGrammar::from_json_schema(on_one_line(schema)))
            }
            Constraint::Regex(pattern) => ("response_format", TopLevelGrammar::from_regex(&pattern)),
            Constraint::ToolCalls(rules) => ("tools", TopLevelGrammar::from_lark(rules.to_lark(vocabulary))),
        };
        let mut matcher = Matcher::new(self.0.create_parser(source));
        match next_mask(&mut matcher) {
            Ok(first_mask) => Ok(Grammar { matcher, first_mask }),
            Err(error) => {
                Err(ErrorKind::Unservable.in_field(field, format!("cannot be enforced: {}", brief(&error))))
            }
        }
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
    error.to_string().split_whitespace().collect::<Vec<_>>().join(" ").chars().take(400).collect()
}

/// Where any amount of white space is allowed, a model can write nothing else until its limit.
pub fn on_one_line(mut schema: Map<String, Value>) -> Value {
    if let Value::Object(options) = schema.entry("x-guidance").or_insert(json!({})) {
        options.entry("whitespace_flexible").or_insert(json!(false));
        options.entry("item_separator").or_insert(json!(", ?"));
        options.entry("key_separator").or_insert(json!(": ?"));
    }
    Value::Object(schema)
}
