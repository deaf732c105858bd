//! A request for text, in terms that both APIs share, and its way to the scheduler's terms.

use std::sync::Arc;

use crate::adapters::AdapterChoice;
use crate::error::{ErrorKind, RequestError, Result, invalid};
use crate::options::Limits;
use crate::proto::Sampling;
use crate::scheduler::Request;
use crate::text::{Constraint, Conversation, Grammar, TextModel};

pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

impl Input {
    /// Roughly, as a measure of the work that it takes.
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Tokens(tokens) => size_of_val(tokens.as_slice()),
            Self::Chat(conversation) => conversation.bytes(),
        }
    }

    /// Its checked tokens, as sentence-transformers makes them if the model has that library's files.
    pub(super) fn tokenize_to_embed(
        self,
        field: &str,
        model: &TextModel,
        longest: usize,
    ) -> Result<Vec<u32>> {
        let (Self::Text(text), Some(settings)) = (&self, model.embedding_input()) else {
            return Ok(self.tokenize(field, model, longest, None)?.0);
        };
        let text = settings.prefix.clone() + text;
        let tokens = model.encode_truncated(&text, settings.max_tokens, settings.truncate_left)?;
        check_tokens(field, &tokens, model, longest).map(|()| tokens)
    }

    /// Its checked tokens, or the last `kept` of them, and the text that they stand for.
    pub(super) fn tokenize(
        self,
        field: &str,
        model: &TextModel,
        longest: usize,
        kept: Option<usize>,
    ) -> Result<(Vec<u32>, String)> {
        let (text, add_special_tokens) = match self {
            Self::Text(text) => (text, true),
            Self::Chat(conversation) => (model.templates.render(conversation)?, false),
            Self::Tokens(tokens) => {
                check_tokens(field, &tokens, model, longest)?;
                return model.decode(&tokens).map(|text| (tokens, text));
            }
        };
        let tokens = match kept {
            Some(kept) => model.encode_tail(&text, add_special_tokens, kept)?,
            None => {
                check_length(field, &text, model, longest)?;
                model.encode(&text, add_special_tokens)?
            }
        };
        check_tokens(field, &tokens, model, longest)?;
        Ok((tokens, text))
    }
}

/// The caller's names for the fields that can only be checked after tokenizing.
#[derive(Clone, Copy, Default)]
pub struct FieldNames {
    pub input: &'static str,
    pub max_new_tokens: &'static str,
}

#[derive(Default)]
pub struct Job {
    pub inputs: Vec<Input>,
    /// Sequences for each input. Each takes the next seed.
    pub copies: usize,
    pub adapter: AdapterChoice,
    pub sampling: Sampling,
    /// Unset: as many as the limit on all tokens allows.
    pub max_new_tokens: Option<usize>,
    /// Keeps this many of a text's last tokens.
    pub truncate: Option<usize>,
    pub stops: Vec<String>,
    pub keep_stop_text: bool,
    pub ignore_end_tokens: bool,
    pub score_prompt: bool,
    pub constraint: Option<Constraint>,
    pub cache_salt: String,
    pub fields: FieldNames,
}

pub struct Prompt {
    /// As given, or as rendered or decoded.
    pub text: String,
    pub tokens: Vec<u32>,
    pub max_new_tokens: usize,
    /// Whether the output is a text of its own, as a chat's reply is, and not the rest of this one.
    pub output_stands_alone: bool,
}

pub(super) struct PlannedSequence {
    pub prompt: Arc<Prompt>,
    pub request: Request,
    pub grammar: Option<Grammar>,
}

impl Job {
    /// Templates, tokenizes and checks the inputs. This is slow.
    pub(super) fn read_inputs(&mut self, text: &TextModel, limits: &Limits) -> Result<Vec<Prompt>> {
        if let Some(token) = self.sampling.logit_bias.keys().find(|&&id| id as usize >= text.logit_count) {
            return Err(unknown_token("logit_bias", *token, text));
        }
        std::mem::take(&mut self.inputs).into_iter().map(|input| self.read(input, text, limits)).collect()
    }

    /// This is slow if there is a grammar to copy.
    pub(super) fn plan(
        &self,
        prompts: Vec<Prompt>,
        grammar: Option<Grammar>,
        text: &TextModel,
    ) -> Vec<PlannedSequence> {
        // A finished grammar allows nothing but the end.
        let ignore_end_tokens = self.ignore_end_tokens && grammar.is_none();

        let mut sequences = Vec::new();
        for prompt in prompts.into_iter().map(Arc::new) {
            for copy in 0..self.copies as u64 {
                let request = Request {
                    prompt: prompt.tokens.clone(),
                    adapter: None,
                    group: None,
                    cache_salt: self.cache_salt.clone(),
                    sampling: Sampling {
                        seed: self.sampling.seed.wrapping_add(copy),
                        ..self.sampling.clone()
                    },
                    max_new_tokens: prompt.max_new_tokens,
                    end_tokens: if ignore_end_tokens { Vec::new() } else { text.end_tokens().to_vec() },
                    score_prompt: self.score_prompt && copy == 0,
                    first_mask: grammar.as_ref().map(|grammar| grammar.first_mask.clone()),
                };
                let grammar = grammar.as_ref().map(Grammar::fork);
                sequences.push(PlannedSequence { prompt: prompt.clone(), request, grammar });
            }
        }
        sequences
    }

    fn read(&self, input: Input, model: &TextModel, limits: &Limits) -> Result<Prompt> {
        // A pattern decides for itself whether the output starts with a space.
        let output_stands_alone =
            matches!(input, Input::Chat(_)) && !matches!(self.constraint, Some(Constraint::Regex(_)));
        let longest = limits.max_input_length.min(limits.max_total_tokens.saturating_sub(1));
        let (tokens, text) = input.tokenize(self.fields.input, model, longest, self.truncate)?;

        let room = limits.max_total_tokens - tokens.len();
        let max_new_tokens = self.max_new_tokens.unwrap_or(room);
        if max_new_tokens > room {
            let (used, total) = (tokens.len(), limits.max_total_tokens);
            let complaint = format!(
                "must be at most {room}, as `{}` has {used} of the {total} tokens allowed in all, \
                 but is {max_new_tokens}",
                self.fields.input
            );
            return Err(too_long(self.fields.max_new_tokens, complaint));
        }
        Ok(Prompt { text, tokens, max_new_tokens, output_stands_alone })
    }
}

/// Refuses a text that is far too long without tokenizing all of it.
pub(super) fn check_length(field: &str, text: &str, model: &TextModel, longest: usize) -> Result<()> {
    if model.surely_exceeds(text, longest)? {
        return Err(too_long(field, format!("must have from 1 to {longest} tokens, but has more")));
    }
    Ok(())
}

pub(super) fn check_tokens(field: &str, tokens: &[u32], model: &TextModel, longest: usize) -> Result<()> {
    if !(1..=longest).contains(&tokens.len()) {
        let complaint = format!("must have from 1 to {longest} tokens, but has {}", tokens.len());
        return Err(if tokens.is_empty() { invalid(field, complaint) } else { too_long(field, complaint) });
    }
    match tokens.iter().find(|&&id| id as usize >= model.logit_count) {
        Some(&token) => Err(unknown_token(field, token, model)),
        None => Ok(()),
    }
}

fn too_long(field: &str, complaint: String) -> RequestError {
    ErrorKind::ContextLength.in_field(field, complaint)
}

fn unknown_token(field: &str, token: u32, model: &TextModel) -> RequestError {
    invalid(field, format!("must have token ids below {}, but has {token}", model.logit_count))
}
