//! A request for text, in terms that both APIs share, and its way to the scheduler's terms.

use std::ops::Range;
use std::sync::Arc;

use super::RepetitionLimit;
use super::images::ImagePrompt;
use crate::adapters::AdapterChoice;
use crate::scheduler::Request;
use crate::text::{Constraint, Conversation, Grammar, ImageList, ReplyRules, Shape, TextModel};
use crate::types::error::{ErrorKind, RequestError, Result, invalid};
use crate::types::identity::Identity;
use crate::types::options::Limits;
use crate::types::proto::{ExpandedPrompt, ImageSpan, Sampling, Task, ThinkingBudget};

pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Box<Conversation>),
}

impl Input {
    /// Roughly, as a measure of the work that it takes.
    pub fn bytes(&self) -> usize {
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
    /// As given, or as rendered or decoded. The model's placeholder stands for each image.
    pub text: String,
    pub tokens: Vec<u32>,
    pub max_new_tokens: usize,
    /// Whether the output is a text of its own, as a chat's reply is, and not the rest of this one.
    pub output_stands_alone: bool,
    pub reply: Arc<ReplyRules>,
    thinking_budget: Option<ThinkingBudget>,
    /// While this is set, it has no tokens.
    pub(super) unexpanded: Option<ImagePrompt>,
    images: Vec<ImageSpan>,
}

impl Prompt {
    pub fn has_images(&self) -> bool {
        !self.images.is_empty()
    }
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

    /// Templates, tokenizes and checks the inputs. This is slow. Without a `placeholder`, Markdown is
    /// text and images are refused.
    pub(super) fn read_inputs(
        &mut self,
        text: &TextModel,
        placeholder: Option<&str>,
        limits: &Limits,
    ) -> Result<Vec<Prompt>> {
        check_ids("logit_bias", self.sampling.logit_bias.keys(), text)?;
        check_ids("stop_token_ids", &self.output.stop_token_ids, text)?;
        check_ids("allowed_token_ids", &self.sampling.allowed_tokens, text)?;
        check_ids("logprob_token_ids", &self.sampling.logprob_tokens, text)?;
        self.sampling.bad_words = text.bad_words(&self.bad_words)?;
        std::mem::take(&mut self.inputs)
            .into_iter()
            .map(|input| self.read(input, text, placeholder, limits))
            .collect()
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
                    images: prompt.images.clone(),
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

    fn read(
        &self,
        input: Input,
        model: &TextModel,
        placeholder: Option<&str>,
        limits: &Limits,
    ) -> Result<Prompt> {
        let (field, shape) =
            (self.fields.input, self.constraint.as_ref().map(|constraint| &constraint.shape));
        let (mut reply, mut output_stands_alone, mut images) = (ReplyRules::default(), false, Vec::new());
        let add_special_tokens = self.add_special_tokens.unwrap_or(!matches!(input, Input::Chat(_)));
        let (text, given_tokens) = match (input, placeholder) {
            (Input::Text(text), None) => (text, None),
            (Input::Text(text), Some(placeholder)) => {
                let mut list = ImageList::default();
                let marked = list.add_from_markdown(field, &text)?;
                (list.write_placeholders(&marked, placeholder, &mut images), None)
            }
            (Input::Chat(conversation), _) => {
                // A pattern decides for itself whether the output starts with a space.
                output_stands_alone = !conversation.continues_final_message
                    && !matches!(shape, Some(Shape::Regex(_) | Shape::Choice(_) | Shape::Grammar(_)));
                let rendered = conversation.render(&model.templates, shape, placeholder)?;
                (reply, images) = (rendered.reply, rendered.images);
                (rendered.prompt, None)
            }
            (Input::Tokens(tokens), _) => {
                let tokens = tokens[self.kept_of(tokens.len())].to_vec();
                check_tokens(field, &tokens, model, longest_prompt(limits))?;
                (model.decode(&tokens)?, Some(tokens))
            }
        };
        let tokens = match given_tokens {
            Some(tokens) => tokens,
            None if images.is_empty() => {
                self.encode(&text, add_special_tokens, model, longest_prompt(limits))?
            }
            None => check_length(field, &text, model, longest_prompt(limits)).map(|()| Vec::new())?,
        };
        let budget = self.thinking_budget.map(|(tokens, field)| model.thinking_budget(field, tokens, &reply));
        Ok(Prompt {
            thinking_budget: budget.transpose()?.flatten(),
            unexpanded: (!images.is_empty()).then(|| ImagePrompt {
                field,
                text: text.clone(),
                images,
                add_special_tokens,
            }),
            images: Vec::new(),
            text,
            tokens,
            max_new_tokens: 0,
            output_stands_alone,
            reply: Arc::new(reply),
        })
    }

    fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
        model: &TextModel,
        longest: usize,
    ) -> Result<Vec<u32>> {
        let tokens = match self.truncate {
            Some(Truncation::First(kept)) => model.encode_head(text, add_special_tokens, kept)?,
            Some(Truncation::Last(kept)) => model.encode_tail(text, add_special_tokens, kept)?,
            None => {
                check_length(self.fields.input, text, model, longest)?;
                model.encode(text, add_special_tokens)?
            }
        };
        check_tokens(self.fields.input, &tokens, model, longest).map(|()| tokens)
    }

    /// The positions that truncation leaves of a prompt.
    fn kept_of(&self, length: usize) -> Range<usize> {
        match self.truncate {
            Some(Truncation::First(kept)) => 0..length.min(kept),
            Some(Truncation::Last(kept)) => length.saturating_sub(kept)..length,
            None => 0..length,
        }
    }

    /// Its ids are not checked, since an image's token may lie beyond those that can be sampled.
    pub(super) fn take_expanded(
        &self,
        prompt: &mut Prompt,
        expanded: ExpandedPrompt,
        limits: &Limits,
    ) -> Result<()> {
        let (field, kept) = (self.fields.input, self.kept_of(expanded.tokens.len()));
        let is_cut =
            |span: &ImageSpan| span.positions().start < kept.start || span.positions().end > kept.end;
        if expanded.spans.iter().any(is_cut) {
            let complaint =
                format!("has {} tokens, and truncating it would cut an image", expanded.tokens.len());
            return Err(too_long(field, complaint));
        }
        let longest = longest_prompt(limits);
        if kept.len() > longest {
            let of_images: u32 = expanded.spans.iter().map(|span| span.length).sum();
            let complaint = format!(
                "must have from 1 to {longest} tokens, but has {}, of which images take {of_images}",
                kept.len()
            );
            return Err(too_long(field, complaint));
        }
        let shift = |span: ImageSpan| ImageSpan { start: span.start - kept.start as u32, ..span };
        prompt.images = expanded.spans.into_iter().map(shift).collect();
        prompt.tokens = expanded.tokens[kept].into();
        Ok(())
    }

    /// Settles how long the output may be, once the prompt has its tokens.
    pub(super) fn fit_output(&self, prompt: &mut Prompt, limits: &Limits) -> Result<()> {
        let room = limits.max_total_tokens - prompt.tokens.len();
        let max_new_tokens =
            self.max_new_tokens.filter(|&most| most <= room || !self.fits_max_new_tokens).unwrap_or(room);
        if max_new_tokens > room {
            let (used, total) = (prompt.tokens.len(), limits.max_total_tokens);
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
        prompt.max_new_tokens = max_new_tokens;
        Ok(())
    }
}

fn longest_prompt(limits: &Limits) -> usize {
    limits.max_input_length.min(limits.max_total_tokens.saturating_sub(1))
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
