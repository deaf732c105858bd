//! The parts of an assistant's reply: reasoning, an answer and tool calls.

mod arguments;
mod formats;
mod literals;
mod parser;
mod stops;
#[cfg(test)]
mod tests;
mod words;

use serde_json::Value;

pub use self::formats::{
    Arguments, BARE_CALLS, CallFormat, GEMMA_QUOTE, MARKED_CALLS, Notation, REASONING_FORMATS,
    ReasoningFormat,
};
pub use self::parser::{ReplyParser, ReplyPart};
pub use self::stops::StoppingParser;
pub use self::words::{Word, around_arguments, markers, spell};
use super::grammar::ArgumentTypes;

#[derive(Clone)]
pub struct Function {
    /// Among the request's tools.
    pub index: usize,
    pub name: String,
    /// The JSON Schema of an object.
    pub parameters: Value,
    /// Whether all of the schema must be enforced, and not just what can be.
    pub is_strict: bool,
}

/// What the caller allows.
#[derive(Clone)]
pub struct CallChoice {
    /// Never empty.
    pub functions: Vec<Function>,
    /// Otherwise the model may answer, before its calls or in their place.
    pub is_required: bool,
    pub allows_several: bool,
}

pub struct CallRules {
    pub format: &'static CallFormat,
    pub choice: CallChoice,
    names: Vec<String>,
    /// For each function, if its arguments are tagged.
    argument_types: Vec<ArgumentTypes>,
}

impl CallRules {
    /// This is slow for large schemas.
    pub fn new(format: &'static CallFormat, choice: CallChoice) -> Self {
        let is_tagged = matches!(format.arguments, Arguments::Tagged { .. });
        let tagged = choice.functions.iter().filter(|_| is_tagged);
        Self {
            format,
            names: choice.functions.iter().map(|function| function.name.clone()).collect(),
            argument_types: tagged.map(|function| ArgumentTypes::of(&function.parameters)).collect(),
            choice,
        }
    }
}

/// Where the prompt leaves the model.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Beginning {
    InReasoning,
    MayReason,
    AfterReasoning,
    #[default]
    InAnswer,
}

/// All that a reply's grammar and its parser must agree on.
#[derive(Default)]
pub struct ReplyRules {
    pub reasoning: Option<&'static ReasoningFormat>,
    pub beginning: Beginning,
    pub calls: Option<CallRules>,
    /// Whether an answer follows a schema or a pattern, so that no call can come after it.
    pub has_constraint: bool,
}

impl ReplyRules {
    /// Otherwise all of the reply is its answer.
    pub fn has_parts(&self) -> bool {
        self.reasoning.is_some() || self.calls.is_some()
    }

    /// What has yet to open the reasoning, and what closes it. `None` if none can come.
    pub fn reasoning_markers(&self) -> Option<(&'static [Word], &'static [Word])> {
        let format = self.reasoning?;
        match self.beginning {
            Beginning::InReasoning => Some((&[], &format.close)),
            Beginning::MayReason => Some((&format.open, &format.close)),
            Beginning::AfterReasoning | Beginning::InAnswer => None,
        }
    }

    /// Whether the text names a place where reasoning or calls begin or end.
    pub fn has_marker_in(&self, text: &str) -> bool {
        let reasoning = self.reasoning.into_iter().flat_map(|format| [&format.open, &format.close]);
        let calls = self.calls.iter().flat_map(|calls| [&calls.format.open, &calls.format.close]);
        let words = reasoning.chain(calls).flatten().flat_map(|word| markers(std::slice::from_ref(word)));
        words.filter(|word| word.len() > 1 && word.starts_with(['<', '['])).any(|word| text.contains(word))
    }

    /// What comes before an answer in words, for a model that writes in channels.
    pub fn answer_prefix(&self) -> &'static [Word] {
        self.reasoning.filter(|_| self.beginning != Beginning::InAnswer).map_or(&[], |format| &format.answer)
    }

    pub fn allows_answer(&self) -> bool {
        self.calls.as_ref().is_none_or(|calls| !calls.choice.is_required)
    }

    /// Whether any text may follow the reasoning, with no word of the format before it.
    pub fn begins_with_free_text(&self) -> bool {
        self.answer_prefix().is_empty() && self.allows_answer() && !self.has_constraint
    }
}
