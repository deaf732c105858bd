//! From a text, a pair or a chat to the tokens that are pooled, as sentence-transformers makes them.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::framing::{PoolingPrompt, Truncation};
use super::{Conversation, TextModel};
use crate::types::error::{ErrorKind, Result, invalid};

const TEXT_ROLES: [&str; 1] = ["user"];
const PAIR_ROLES: [&str; 2] = ["query", "document"];

/// From sentence-transformers' files.
#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct PoolingSettings {
    truncation: Truncation,
    prompts: BTreeMap<String, String>,
    default_prompt: String,
    /// If texts go through the chat template.
    messages: Option<MessageSettings>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
struct MessageSettings {
    /// Whether a message's content is a list of parts.
    structured: bool,
    variables: Map<String, Value>,
    /// Whether a text that is truncated still ends as the template does.
    restore_suffix: bool,
}

/// What a caller may choose.
#[derive(Clone, Default, PartialEq)]
pub struct InputOptions {
    /// Truncates to this many, or to the model's own limit if that is lower.
    pub max_tokens: Option<usize>,
    pub truncate_left: Option<bool>,
    /// Unset: for a text, but not where a chat template writes its own.
    pub add_special_tokens: Option<bool>,
    pub instruction: Instruction,
    /// For the second text of a pair.
    pub max_document_tokens: Option<usize>,
}

/// sentence-transformers calls it a prompt. It goes before the text, or into a system message.
#[derive(Clone, Default, PartialEq)]
pub enum Instruction {
    #[default]
    Default,
    Named(String),
    Text(String),
}

/// For the inputs of one request. One that is too long comes back with a token more than `longest`.
pub struct PoolingEncoder<'a> {
    model: &'a TextModel,
    options: &'a InputOptions,
    instruction: &'a str,
    longest: usize,
    instruction_length: usize,
    /// For texts and for pairs: how they go through the chat template, if they do.
    templates: [OnceCell<Result<Option<MessageSettings>>>; 2],
}

impl<'a> PoolingEncoder<'a> {
    pub fn new(model: &'a TextModel, options: &'a InputOptions, longest: usize) -> Result<Self> {
        let settings = model.settings.pooling_input.as_ref();
        let instruction = match &options.instruction {
            Instruction::Default => settings.map_or("", |it| &it.default_prompt),
            Instruction::Text(text) => text,
            Instruction::Named(name) => named_prompt(settings, name)?,
        };
        let mut instruction_length = 0;
        if !instruction.is_empty() && settings.is_none_or(|it| it.messages.is_none()) {
            // With the token before the text, and without the one after.
            let tokens =
                model.frame_text(instruction, true, Truncation { max_tokens: longest, left: false })?;
            let is_special = |&token: &u32| model.lexicon.vocabulary.is_special(token);
            instruction_length = tokens.len() - usize::from(tokens.last().is_some_and(is_special));
        }
        Ok(Self { model, options, instruction, longest, instruction_length, templates: Default::default() })
    }

    pub fn text(&self, text: &str) -> Result<PoolingPrompt> {
        let cut = self.truncation(self.settings().map(|it| it.truncation));
        if let Some(messages) = self.template_for(&TEXT_ROLES)? {
            return self.templated(messages, &TEXT_ROLES, &[text], cut);
        }
        let tokens =
            self.model.frame_text(&format!("{}{text}", self.instruction), self.is_framed(true), cut)?;
        Ok(PoolingPrompt { tokens, second_segment: 0, instruction_length: self.instruction_length })
    }

    /// As in sentence-transformers' CrossEncoder, a pair is always truncated to fit the model.
    pub fn pair(&self, query: &str, document: &str) -> Result<PoolingPrompt> {
        let document = self.document(document)?;
        let own = self.settings().map_or(self.model.settings.framing.truncation, |it| it.truncation);
        let cut = self.truncation(Some(own));
        if let Some(messages) = self.template_for(&PAIR_ROLES)? {
            return self.templated(messages, &PAIR_ROLES, &[query, document], cut);
        }
        let query = format!("{}{query}", self.instruction);
        let prompt = self.model.frame_pair([&query, document], self.is_framed(true), cut)?;
        Ok(PoolingPrompt { instruction_length: self.instruction_length, ..prompt })
    }

    pub fn document<'text>(&self, text: &'text str) -> Result<&'text str> {
        self.options.max_document_tokens.map_or(Ok(text), |most| self.model.first_tokens_of(text, most))
    }

    pub fn chat(&self, conversation: Conversation) -> Result<PoolingPrompt> {
        if self.options.instruction != Instruction::Default {
            return Err(invalid("messages", "take no `prompt_name` or `instruction`. Use a system message"));
        }
        let text = conversation.render(&self.model.templates, None, None)?.prompt;
        let tokens = self.model.frame_text(&text, self.is_framed(false), self.truncation(None))?;
        Ok(PoolingPrompt { tokens, ..PoolingPrompt::default() })
    }

    /// They already hold any instruction.
    pub fn tokens(&self, tokens: &[u32]) -> PoolingPrompt {
        let kept = self.truncation(None).keep(tokens, self.options.max_tokens.unwrap_or(usize::MAX));
        PoolingPrompt {
            tokens: kept.to_vec(),
            second_segment: 0,
            instruction_length: self.instruction_length,
        }
    }

    fn settings(&self) -> Option<&'a PoolingSettings> {
        self.model.settings.pooling_input.as_ref()
    }

    fn is_framed(&self, by_default: bool) -> bool {
        self.options.add_special_tokens.unwrap_or(by_default)
    }

    fn truncation(&self, own: Option<Truncation>) -> Truncation {
        let limits = [self.options.max_tokens, own.map(|own| own.max_tokens)];
        let side = own.unwrap_or(self.model.settings.framing.truncation);
        Truncation {
            max_tokens: limits.into_iter().flatten().fold(self.longest + 1, usize::min),
            left: self.options.truncate_left.unwrap_or(side.left),
        }
    }

    fn template_for(&self, roles: &[&str]) -> Result<Option<&MessageSettings>> {
        let find = || match self.settings().map(|it| &it.messages) {
            Some(Some(messages)) if self.shown(messages, roles)?.contains(&false) => Err(ErrorKind::Template
                .because(format!(
                    "the chat template leaves out a message of the role {}. It takes another kind of input",
                    roles.join(" or ")
                ))),
            Some(messages) => Ok(messages.clone()),
            // Without those files, only a template that is for pairs alone is sure to be meant for them.
            None => {
                let flat = MessageSettings { restore_suffix: true, ..MessageSettings::default() };
                let shown = || self.shown(&flat, &[PAIR_ROLES.as_slice(), &TEXT_ROLES].concat());
                let is_for_pairs =
                    roles == PAIR_ROLES && shown().is_ok_and(|shown| shown == [true, true, false]);
                Ok(is_for_pairs.then_some(flat))
            }
        };
        self.templates[roles.len() - 1].get_or_init(find).as_ref().map(Option::as_ref).map_err(Clone::clone)
    }

    /// Whether each role's text reaches the prompt.
    fn shown(&self, messages: &MessageSettings, roles: &[&str]) -> Result<Vec<bool>> {
        let marks = &["70001", "70002", "70003"][..roles.len()];
        let prompt = self.render(messages, roles, marks)?;
        Ok(marks.iter().map(|mark| prompt.contains(mark)).collect())
    }

    fn templated(
        &self,
        messages: &MessageSettings,
        roles: &[&str],
        texts: &[&str],
        cut: Truncation,
    ) -> Result<PoolingPrompt> {
        let mut tokens =
            self.model.frame_text(&self.render(messages, roles, texts)?, self.is_framed(false), cut)?;
        if messages.restore_suffix && tokens.len() == cut.max_tokens {
            // The template's own end is what two different inputs have in common.
            let encode = |filler| self.model.encode(&self.render(messages, roles, &[filler; 2])?, false);
            let (one, other) = (encode("0")?, encode("1 2 3 4")?);
            let shared = one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count();
            let shared = shared.min(tokens.len());
            tokens.truncate(tokens.len() - shared);
            tokens.extend(&one[one.len() - shared..]);
        }
        Ok(PoolingPrompt { tokens, ..PoolingPrompt::default() })
    }

    fn render(&self, messages: &MessageSettings, roles: &[&str], texts: &[&str]) -> Result<String> {
        let message = |(role, text): (&&str, &&str)| match messages.structured {
            true => json!({"role": role, "content": [{"type": "text", "text": text}]}),
            false => json!({"role": role, "content": text}),
        };
        let system = (!self.instruction.is_empty()).then_some((&"system", &self.instruction));
        let all = system.into_iter().chain(roles.iter().zip(texts)).map(message).collect();
        self.model.templates.render_as_given(all, messages.variables.clone())
    }
}

fn named_prompt<'a>(settings: Option<&'a PoolingSettings>, name: &str) -> Result<&'a str> {
    match settings {
        Some(settings) => settings.prompts.get(name).map(String::as_str).ok_or_else(|| {
            let names = settings.prompts.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            invalid("prompt_name", format!("must be one of this model's: {names:.500}"))
        }),
        // In sentence-transformers these two always exist.
        None if PAIR_ROLES.contains(&name) => Ok(""),
        None => Err(invalid("prompt_name", "names no prompt, since this model has none. Leave it out")),
    }
}
