//! Structured output: llguidance turns a schema or a pattern into the tokens allowed at each step.

mod alternatives;
mod gbnf;
mod lark;
mod numbers;
mod objects;
mod reply;
mod schema;
mod values;

use std::sync::Arc;

use anyhow::ensure;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde_json::Value;

pub use self::alternatives::{ArgumentTypes, JsonType};
use self::lark::{Lark, any_of, literal};
use self::schema::{MAX_SOURCE_BYTES, answer_rule};
use super::{ReplyRules, Vocabulary};
use crate::types::TokenBitmask;
use crate::types::error::{ErrorKind, RequestError, Result, invalid};

/// Each sequence has its own copy of the grammar, of some twenty times its source's size.
const MAX_COPIES: usize = 128;
const MAX_COPIED_BYTES: usize = 2 << 20;
/// Several times what the deepest schema that is allowed needs. Only touched pages cost memory.
pub const COMPILER_STACK_BYTES: usize = 128 << 20;

/// llguidance's defaults fail in the middle of an object that has a few hundred optional properties.
const MAX_ITEMS_IN_ROW: usize = 100_000;
const MAX_ITEMS_IN_STEP: usize = 4_000_000;

/// What an answer must look like.
pub struct Constraint {
    /// The request's field that asked for it.
    pub field: &'static str,
    pub shape: Shape,
}

pub enum Shape {
    JsonSchema(Value),
    Regex(String),
    /// Never empty, nor is any of them.
    Choice(Vec<String>),
    /// In Lark or GBNF.
    Grammar(String),
}

/// All that a request's output is held to.
pub struct GrammarSource {
    pub constraint: Option<Constraint>,
    pub reply: Arc<ReplyRules>,
}

pub struct GrammarCompiler {
    factory: ParserFactory,
    /// Those that do not end the output.
    special_tokens: Vec<u32>,
}

/// One sequence's position in a grammar.
pub struct Grammar {
    matcher: Matcher,
    pub first_mask: TokenBitmask,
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
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        (limits.max_items_in_row, limits.step_max_items) = (MAX_ITEMS_IN_ROW, MAX_ITEMS_IN_STEP);
        let is_listed = |id: &u32| vocabulary.is_special(*id) && !end_tokens.contains(id);
        Ok(Self { factory, special_tokens: (0..logit_count as u32).filter(is_listed).collect() })
    }

    pub fn compile(&self, source: &GrammarSource, vocabulary: &Vocabulary) -> Result<Grammar> {
        let mut lark = Lark::new(vocabulary, &self.special_tokens);
        let start = reply::reply_rule(&mut lark, &source.reply, source.constraint.as_ref())?;
        let mut matcher =
            Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(lark.finish(&start))));
        let first_mask = next_mask(&mut matcher).map_err(|error| unenforceable(source.field(), &error))?;
        Ok(Grammar { matcher, first_mask })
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

impl Constraint {
    fn rule(&self, lark: &mut Lark) -> Result<String> {
        let mut rule = || {
            ensure!(
                self.bytes() <= MAX_SOURCE_BYTES || matches!(self.shape, Shape::JsonSchema(_)),
                "it may have at most {MAX_SOURCE_BYTES} bytes"
            );
            match &self.shape {
                Shape::JsonSchema(schema) => answer_rule(lark, schema),
                Shape::Regex(pattern) => Ok(lark.lexeme(&format!("/{}/", regex_to_lark(pattern, "")))),
                Shape::Grammar(source) => Ok(lark.rule(&format!("%lark {{\n{}\n}}", gbnf::to_lark(source)))),
                Shape::Choice(choices) => {
                    Ok(lark.lexeme(&any_of(choices.iter().map(|choice| literal(choice)))))
                }
            }
        };
        rule().map_err(|error| unenforceable(self.field, &error))
    }

    fn bytes(&self) -> usize {
        match &self.shape {
            Shape::JsonSchema(schema) => schema.to_string().len(),
            Shape::Regex(source) | Shape::Grammar(source) => source.len(),
            Shape::Choice(choices) => choices.iter().map(|choice| choice.len() + 1).sum(),
        }
    }
}

impl GrammarSource {
    /// `None` if the output is free.
    pub fn new(constraint: Option<Constraint>, reply: Arc<ReplyRules>) -> Option<Self> {
        (constraint.is_some() || reply.calls.is_some()).then_some(Self { constraint, reply })
    }

    pub fn field(&self) -> &'static str {
        self.constraint.as_ref().map_or("tools", |constraint| constraint.field)
    }

    pub fn check_copies(&self, sequences: usize) -> Result<()> {
        let functions = self.reply.calls.iter().flat_map(|calls| &calls.choice.functions);
        let tools: usize = functions.map(|function| function.parameters.to_string().len()).sum();
        let bytes = tools + self.constraint.as_ref().map_or(0, Constraint::bytes);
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
}

impl Grammar {
    /// A copy that shares no lock with this one.
    pub fn fork(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), first_mask: self.first_mask.clone() }
    }

    pub fn mask_after(&mut self, token: u32) -> Result<TokenBitmask, String> {
        let mask = self.matcher.consume_token(token).and_then(|()| next_mask(&mut self.matcher));
        mask.map_err(|error| brief(&error))
    }
}

fn next_mask(matcher: &mut Matcher) -> anyhow::Result<TokenBitmask> {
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
