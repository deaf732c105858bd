//! A request for text, in terms that both APIs share, and its way to the scheduler's terms.

use std::sync::Arc;

use super::RepetitionLimit;
use crate::adapters::AdapterChoice;
use crate::scheduler::Request;
use crate::text::{Constraint, Conversation, Grammar, ReplyRules, Shape, TextModel};
use crate::types::error::{ErrorKind, RequestError, Result, invalid};
use crate::types::identity::Identity;
use crate::types::options::Limits;
use crate::types::proto::{Sampling, Task, ThinkingBudget};

pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Conversation>),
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
}

/// The caller's names for the fields that can only be checked after tokenizing.
#[derive(Clone, Copy, Default)]
pub struct FieldNames {
    pub input: &'static str,
    pub max_new_tokens: &'static str,
}

/// How many of a prompt's tokens are kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Truncation {
    First(usize),
    Last(usize),
}

/// How tokens become text, and what in that ends the output.
#[derive(Clone, Default)]
pub struct OutputRules {
    pub stops: Vec<String>,
    /// They end the output as the model's end tokens do, even where those are ignored.
    pub stop_token_ids: Vec<u32>,
    pub include_stop_sequence: bool,
    pub keeps_special_tokens: bool,
    pub repetition: Option<RepetitionLimit>,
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
    /// Whether that is lowered to what the prompt leaves, and not refused.
    pub fits_max_new_tokens: bool,
    pub truncate: Option<Truncation>,
    /// Unset: for a text, but not for a chat, whose template writes its own.
    pub add_special_tokens: Option<bool>,
    pub output: OutputRules,
    pub bad_words: Vec<String>,
    /// The most tokens of reasoning, and the field that says so.
    pub thinking_budget: Option<(u32, &'static str)>,
    /// If it is set, the copies are the beams of a search.
    pub beam_length_penalty: Option<f64>,
    pub ignore_eos: bool,
    pub prompt_logprobs: bool,
    pub constraint: Option<Constraint>,
    pub caller: Identity,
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
    pub reply: Arc<ReplyRules>,
    thinking_budget: Option<ThinkingBudget>,
}

pub(super) struct PlannedSequence {
    pub prompt: Arc<Prompt>,
    pub request: Request,
    pub grammar: Option<Grammar>,
}

impl Job {
    /// A limit that the caller has stated replaces the default, and must fit.
    pub fn limit_output(&mut self, stated: Option<usize>) {
        if stated.is_some() {
            (self.max_new_tokens, self.fits_max_new_tokens) = (stated, false);
        }
    }

    /// Templates, tokenizes and checks the inputs. This is slow.
    pub(super) fn read_inputs(&mut self, text: &TextModel, limits: &Limits) -> Result<Vec<Prompt>> {
        check_ids("logit_bias", self.sampling.logit_bias.keys(), text)?;
        check_ids("stop_token_ids", &self.output.stop_token_ids, text)?;
        check_ids("allowed_token_ids", &self.sampling.allowed_tokens, text)?;
        check_ids("logprob_token_ids", &self.sampling.logprob_tokens, text)?;
        self.sampling.bad_words = text.bad_words(&self.bad_words)?;
        std::mem::take(&mut self.inputs).into_iter().map(|input| self.read(input, text, limits)).collect()
    }

    /// A grammar may allow just one token, such as the end, so nothing else may rule tokens out.
    pub(super) fn check_beside_grammar(&self, field: &str) -> Result<()> {
        let rivals = [
            ("min_tokens", self.sampling.min_tokens > 0),
            ("allowed_token_ids", !self.sampling.allowed_tokens.is_empty()),
            ("bad_words", !self.bad_words.is_empty()),
            ("use_beam_search", self.beam_length_penalty.is_some()),
        ];
        let rival = rivals.into_iter().find(|(_, is_set)| *is_set);
        rival.map_or(Ok(()), |(name, _)| Err(invalid(name, format!("must be left out with `{field}`"))))
    }

    /// This is slow if there is a grammar to copy.
    pub(super) fn plan(
        &self,
        prompts: Vec<Prompt>,
        grammar: Option<Grammar>,
        text: &TextModel,
    ) -> Vec<PlannedSequence> {
        // A finished grammar allows nothing but the end.
        let ignore_eos = self.ignore_eos && grammar.is_none();
        let end_tokens =
            [if ignore_eos { &[] } else { text.eos_token_ids() }, &self.output.stop_token_ids].concat();

        let mut sequences = Vec::new();
        for prompt in prompts.into_iter().map(Arc::new) {
            for copy in 0..self.copies as u64 {
                let request = Request {
                    task: Task::Generate,
                    prompt: prompt.tokens.clone(),
                    cache_salt: self.caller.cache_salt(&self.cache_salt),
                    sampling: Sampling {
                        seed: self.sampling.seed.wrapping_add(copy),
                        end_tokens: if self.sampling.min_tokens > 0 {
                            end_tokens.clone()
                        } else {
                            Vec::new()
                        },
                        thinking_budget: prompt.thinking_budget.clone(),
                        ..self.sampling.clone()
                    },
                    max_new_tokens: prompt.max_new_tokens,
                    end_tokens: end_tokens.clone(),
                    prompt_logprobs: self.prompt_logprobs && copy == 0,
                    first_mask: grammar.as_ref().map(|grammar| grammar.first_mask.clone()),
                    ..Request::default()
                };
                let grammar = grammar.as_ref().map(Grammar::fork);
                sequences.push(PlannedSequence { prompt: prompt.clone(), request, grammar });
            }
        }
        sequences
    }

    fn read(&self, input: Input, model: &TextModel, limits: &Limits) -> Result<Prompt> {
        let (field, shape) =
            (self.fields.input, self.constraint.as_ref().map(|constraint| &constraint.shape));
        let (mut reply, mut output_stands_alone) = (ReplyRules::default(), false);
        let longest = limits.max_input_length.min(limits.max_total_tokens.saturating_sub(1));
        let encode = |text: String, is_raw: bool| {
            let add_special_tokens = self.add_special_tokens.unwrap_or(is_raw);
            let tokens = match self.truncate {
                Some(Truncation::First(kept)) => model.encode_head(&text, add_special_tokens, kept)?,
                Some(Truncation::Last(kept)) => model.encode_tail(&text, add_special_tokens, kept)?,
                None => {
                    check_length(field, &text, model, longest)?;
                    model.encode(&text, add_special_tokens)?
                }
            };
            check_tokens(field, &tokens, model, longest).map(|()| (tokens, text))
        };
        let (tokens, text) = match input {
            Input::Text(text) => encode(text, true)?,
            Input::Chat(conversation) => {
                // A pattern decides for itself whether the output starts with a space.
                output_stands_alone = !conversation.continues_final_message
                    && !matches!(shape, Some(Shape::Regex(_) | Shape::Choice(_) | Shape::Grammar(_)));
                let text;
                (text, reply) = conversation.render(&model.templates, shape)?;
                encode(text, false)?
            }
            Input::Tokens(mut tokens) => {
                match self.truncate {
                    Some(Truncation::First(kept)) => tokens.truncate(kept),
                    Some(Truncation::Last(kept)) => drop(tokens.drain(..tokens.len().saturating_sub(kept))),
                    None => {}
                }
                check_tokens(field, &tokens, model, longest)?;
                model.decode(&tokens).map(|text| (tokens, text))?
            }
        };

        let room = limits.max_total_tokens - tokens.len();
        let max_new_tokens =
            self.max_new_tokens.filter(|&most| most <= room || !self.fits_max_new_tokens).unwrap_or(room);
        if max_new_tokens > room {
            let (used, total) = (tokens.len(), limits.max_total_tokens);
            let complaint = format!(
                "must be at most {room}, as `{}` has {used} of the {total} tokens allowed in all, \
                 but is {max_new_tokens}",
                self.fields.input
            );
            return Err(too_long(self.fields.max_new_tokens, complaint));
        }
        if self.sampling.min_tokens as usize > max_new_tokens {
            return Err(invalid(
                "min_tokens",
                format!("must be at most {max_new_tokens}, the output's limit"),
            ));
        }
        let budget = self.thinking_budget.map(|(tokens, field)| model.thinking_budget(field, tokens, &reply));
        Ok(Prompt {
            thinking_budget: budget.transpose()?.flatten(),
            text,
            tokens,
            max_new_tokens,
            output_stands_alone,
            reply: Arc::new(reply),
        })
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
    check_ids(field, tokens, model)
}

pub(super) fn too_long(field: &str, complaint: String) -> RequestError {
    ErrorKind::ContextLength.in_field(field, complaint)
}

pub fn check_ids<'a>(field: &str, ids: impl IntoIterator<Item = &'a u32>, model: &TextModel) -> Result<()> {
    match ids.into_iter().find(|&&id| id as usize >= model.logit_count) {
        Some(id) => {
            Err(invalid(field, format!("must have token ids below {}, but has {id}", model.logit_count)))
        }
        None => Ok(()),
    }
}
