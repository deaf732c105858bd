//! From a conversation to its prompt, and to the rules that the reply will follow.

mod history;
mod image_parts;
mod probe;
mod python_json;
mod python_values;
mod skeleton;
mod template;

use std::collections::HashSet;

use serde_json::{Map, Value};

pub use self::history::CALL_ID_LENGTH;
use self::history::append_to_last_turn;
use self::probe::{Probe, Traits};
use self::python_json::to_python_json;
pub use self::template::ChatTemplates;
use super::grammar::Shape;
use super::images::{ImageList, ImageSource, ONLY_TEXT};
use super::reply::{Beginning, CallChoice, CallRules, ReasoningFormat, ReplyRules, spell};
use crate::types::error::{ErrorKind, Result, invalid};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
const MAX_OTHER_ROLES: usize = 8;
/// Shows where the last message's text ends in the prompt. Its space shows whether the template trims.
const END_OF_TEXT: &str = "graft7continues7here ";

#[derive(Default)]
pub struct Conversation {
    /// As transformers takes them.
    pub messages: Vec<Value>,
    /// Marked in the messages' texts.
    pub images: ImageList,
    pub tools: Option<Tools>,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
    pub reasoning_effort: Option<String>,
    pub documents: Option<Vec<Value>>,
    pub continues_final_message: bool,
    /// Whether the caller's API has a place for reasoning apart from the answer.
    pub separates_reasoning: bool,
}

pub struct RenderedChat {
    pub prompt: String,
    /// In the order of their placeholders.
    pub images: Vec<ImageSource>,
    pub reply: ReplyRules,
}

pub struct Tools {
    /// As the caller wrote them, since the order of their keys shows in the prompt.
    pub definitions: Vec<Value>,
    /// Unset if they are only shown.
    pub choice: Option<CallChoice>,
    /// Follows the last user message.
    pub prompt: Option<String>,
}

impl Conversation {
    /// Roughly its size as JSON.
    pub fn bytes(&self) -> usize {
        let tools = self.tools.iter().flat_map(|tools| &tools.definitions);
        let values = self.messages.iter().chain(tools).chain(self.documents.iter().flatten());
        values.chain(self.variables.values()).map(json_bytes).sum::<usize>() + self.images.bytes()
    }

    /// The reply's answer may have a `shape`. Without a `placeholder`, images are refused.
    pub fn render(
        mut self,
        templates: &ChatTemplates,
        shape: Option<&Shape>,
        placeholder: Option<&str>,
    ) -> Result<RenderedChat> {
        let placeholder = self.images.first().map(|image| {
            placeholder.ok_or_else(|| invalid(&image.field, format!("is an image, but {ONLY_TEXT}")))
        });
        let placeholder = placeholder.transpose()?;
        if let Some(effort) = &self.reasoning_effort {
            self.variables.entry("enable_thinking").or_insert((effort != "none").into());
            self.variables.entry("reasoning_effort").or_insert(effort.as_str().into());
        }
        let probe = Probe::new(templates, self.tools.is_some(), &self.variables)?;
        let traits = probe.traits();
        self.check(&probe, &traits)?;
        let adaptation = skeleton::adaptation_for(&self.messages, &probe, &traits)?;
        let takes_parts = placeholder.is_some_and(|it| image_parts::are_taken(&probe, it));

        let (mut definitions, mut calls) = (None, None);
        if let Some(mut tools) = self.tools {
            if let Some(choice) = tools.choice {
                let format = traits.call_format.ok_or_else(|| {
                    let complaint =
                        "cannot be used: this chat template writes calls in a format that Graft cannot read";
                    ErrorKind::Tool.in_field("tools", complaint)
                })?;
                let description =
                    (!traits.shows_tools).then(|| history::describe_tools(&tools.definitions, format));
                for paragraph in tools.prompt.iter().chain(&description) {
                    append_to_last_turn(&mut self.messages, paragraph);
                }
                calls = Some(CallRules::new(format, choice));
            }
            if traits.needs_full_tools {
                tools.definitions.iter_mut().for_each(history::complete_tool);
            }
            definitions = Some(tools.definitions);
        }
        self.variables.extend(self.documents.map(|documents| ("documents".into(), documents.into())));

        let mut begun = None;
        if self.continues_final_message {
            let Some(Value::String(text)) = self.messages.last_mut().map(|message| &mut message["content"])
            else {
                return Err(invalid("continue_final_message", "needs a last message with text"));
            };
            begun = Some(text.clone());
            *text += END_OF_TEXT;
            self.variables.insert("add_generation_prompt".into(), false.into());
        }
        let mut messages = adaptation.apply(self.messages);
        let images = placeholder.map(|it| image_parts::place(&mut messages, self.images, it, takes_parts));
        let images = images.unwrap_or_default();
        let mut prompt = templates.render(messages, definitions, &self.variables)?;
        if begun.is_some() {
            cut_after_final_text(&mut prompt)?;
        }

        let mut beginning =
            traits.reasoning.map_or(Beginning::InAnswer, |it| beginning(it, &prompt, begun.as_deref()));
        if let Some(format) = traits.reasoning.filter(|_| !self.separates_reasoning) {
            // All of the output must have the shape, so the prompt ends the reasoning.
            if shape.is_some() && beginning != Beginning::InAnswer {
                prompt.extend((beginning == Beginning::InReasoning).then(|| spell(&format.close)));
                prompt += &spell(&format.answer);
            }
            return Ok(RenderedChat { prompt, images, reply: ReplyRules::default() });
        }
        // A pattern may describe the reasoning too, markers and all.
        if beginning == Beginning::MayReason && matches!(shape, Some(Shape::Regex(_) | Shape::Grammar(_))) {
            let has_channels = traits.reasoning.is_some_and(|format| !format.answer.is_empty());
            beginning = if has_channels { Beginning::AfterReasoning } else { Beginning::InAnswer };
        }
        let reply =
            ReplyRules { reasoning: traits.reasoning, beginning, calls, has_constraint: shape.is_some() };
        Ok(RenderedChat { prompt, images, reply })
    }

    /// Refuses what the template would leave out.
    fn check(&self, probe: &Probe, traits: &Traits) -> Result<()> {
        let mut other_roles = HashSet::new();
        for (index, message) in self.messages.iter().enumerate() {
            let role = message["role"].as_str().unwrap_or_default();
            if !ROLES.contains(&role)
                && other_roles.insert(role)
                && (other_roles.len() > MAX_OTHER_ROLES || !probe.knows_role(role, &traits.adaptation))
            {
                let complaint =
                    format!("must be one of {}, or another that the template knows", ROLES.join(", "));
                return Err(invalid(&format!("messages[{index}].role"), complaint));
            }
        }
        let is_moot = |effort: &String| effort == "none" && traits.reasoning.is_none();
        if !traits.heeds_reasoning_effort && self.reasoning_effort.as_ref().is_some_and(|it| !is_moot(it)) {
            return Err(invalid(
                "reasoning_effort",
                "has no effect on this model's chat template. Leave it out",
            ));
        }
        if !traits.can_skip_reasoning
            && self.reasoning_effort.as_ref().is_some_and(|it| it == "none" && !is_moot(it))
        {
            let complaint = "cannot be none: this model's chat template cannot turn reasoning off. Use low";
            return Err(invalid("reasoning_effort", complaint));
        }
        if !traits.shows_documents && self.documents.as_ref().is_some_and(|documents| !documents.is_empty()) {
            return Err(invalid(
                "documents",
                "are not shown by this model's chat template. Put them in a message",
            ));
        }
        Ok(())
    }
}

fn cut_after_final_text(prompt: &mut String) -> Result<()> {
    let Some(end) = prompt.rfind(END_OF_TEXT.trim_end()) else {
        return Err(invalid(
            "continue_final_message",
            "cannot be done: the template leaves that message out",
        ));
    };
    let keeps_spaces = prompt[end..].starts_with(END_OF_TEXT);
    prompt.truncate(if keeps_spaces { end } else { prompt[..end].trim_end().len() });
    Ok(())
}

/// `begun` is the text of a message that the model continues.
fn beginning(format: &ReasoningFormat, prompt: &str, begun: Option<&str>) -> Beginning {
    let (open, close) = (spell(&format.open), spell(&format.close));
    let ends_with = |words: &str| {
        let backwards = prompt.chars().rev().filter(|letter| !letter.is_whitespace());
        backwards.take(words.chars().count()).eq(words.chars().rev())
    };
    match begun {
        _ if ends_with(&open) => Beginning::InReasoning,
        Some(text) if text.rfind(&open) > text.rfind(&close) => Beginning::InReasoning,
        Some(_) => Beginning::InAnswer,
        // With channels, every turn begins just as it goes on after the reasoning.
        None if ends_with(&close) && format.answer.is_empty() => Beginning::AfterReasoning,
        None => Beginning::MayReason,
    }
}

fn json_bytes(value: &Value) -> usize {
    4 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(json_bytes).sum(),
        Value::Object(fields) => fields.iter().map(|(key, item)| key.len() + json_bytes(item)).sum(),
        _ => 0,
    }
}
