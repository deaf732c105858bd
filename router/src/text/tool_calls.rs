//! Tool calls in a model's output: the grammar that shapes them, and the parser that reads them back.
//!
//! A call is always `{"name": "NAME", "KEY": ARGUMENTS}`. What surrounds it follows the chat
//! template, so that a model calls tools in the way that it was trained to.

use serde_json::{Map, Value};

use super::schema::prepare_schema;
use super::{StopMatcher, Vocabulary};

const TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];
/// The template's marker, then what models write in its place: Granite 3.1 prefers the plain tag.
const LIST_MARKERS: [&[&str]; 2] = [&["[TOOL_CALLS]"], &["<|tool_call|>", "<tool_call>"]];

#[derive(Clone, Copy)]
pub enum CallFormat {
    /// Each call between tags, as Qwen and Hermes write them.
    Tagged,
    /// A marker and a JSON list of calls, as Mistral and Granite write them.
    Listed { markers: &'static [&'static str] },
    /// One call on its own, as Llama 3 writes it.
    Bare { arguments_key: &'static str },
}

impl CallFormat {
    pub fn of_template(source: &str) -> Self {
        if source.contains(TAGS[0]) {
            Self::Tagged
        } else if let Some(markers) = LIST_MARKERS.into_iter().find(|markers| source.contains(markers[0])) {
            Self::Listed { markers }
        } else {
            Self::Bare {
                arguments_key: if source.contains(r#""parameters": "#) { "parameters" } else { "arguments" },
            }
        }
    }

    fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Tagged => &TAGS[..1],
            Self::Listed { markers } => markers,
            Self::Bare { .. } => &[],
        }
    }

    /// A call's text up to its arguments.
    pub fn call_head(self, name: &str) -> String {
        let key = if let Self::Bare { arguments_key } = self { arguments_key } else { "arguments" };
        format!(r#"{{"name": {}, "{key}": "#, Value::from(name))
    }
}

#[derive(Clone)]
pub struct Function {
    /// Among the request's tools.
    pub index: usize,
    pub name: String,
    pub parameters: Map<String, Value>,
}

#[derive(Clone)]
pub struct CallRules {
    pub format: CallFormat,
    pub functions: Vec<Function>,
    /// Whether the model may answer in words, before its calls or in their place.
    pub allow_text: bool,
    pub allow_several: bool,
}

impl CallRules {
    pub fn to_lark(&self, vocabulary: &Vocabulary) -> anyhow::Result<String> {
        let quoted = |text: &str| Value::from(text).to_string();
        let special = |text: &str| vocabulary.find_special(text).map(|id| format!("<[{id}]>"));
        let symbol = |text: &str| special(text).unwrap_or_else(|| quoted(text));
        // A lazy rule ends the free text at the first place where its ending appears.
        let opening = |name: &str, text: &str, after_text: bool| match (after_text, special(text)) {
            (false, _) => format!("{name}: {}", symbol(text)),
            (true, Some(token)) => format!("{name}: TEXT? {token}"),
            (true, None) => format!("{name}[lazy]: TEXT {}", quoted(text)),
        };
        let more = |rule: String| if self.allow_several { format!("({rule})*") } else { String::new() };

        let mut rules = vec![format!("start: calls{}", if self.allow_text { " | TEXT" } else { "" })];
        rules.push("TEXT: /(?s:.*)/".into());
        rules.push(match self.format {
            CallFormat::Tagged => {
                let rest = format!(r#""\n" call "\n" {}"#, symbol(TAGS[1]));
                format!("calls: marker {rest} {}", more(format!(r#""\n" {} {rest}"#, symbol(TAGS[0]))))
            }
            CallFormat::Listed { .. } => {
                format!(r#"calls: marker " "? "[" call {} "]""#, more(r#"", " call"#.into()))
            }
            CallFormat::Bare { .. } => "calls: call".into(),
        });
        let markers = self.format.markers();
        let names: Vec<String> = (0..markers.len()).map(|index| format!("marker_{index}")).collect();
        rules.extend(names.iter().zip(markers).map(|(name, marker)| opening(name, marker, self.allow_text)));
        rules.extend((!names.is_empty()).then(|| format!("marker: {}", names.join(" | "))));
        let mut calls = Vec::new();
        for (index, function) in self.functions.iter().enumerate() {
            let head = self.format.call_head(&function.name);
            rules.push(opening(&format!("head_{index}"), &head, self.allow_text && markers.is_empty()));
            rules.push(format!("arguments_{index}: %json {}", prepare_schema(function.parameters.clone())?));
            calls.push(format!(r#"head_{index} arguments_{index} "}}""#));
        }
        rules.push(format!("call: {}", calls.join(" | ")));
        Ok(rules.join("\n"))
    }
}

#[derive(Debug, PartialEq)]
pub enum ReplyPart {
    Text(String),
    Call {
        name: String,
    },
    /// More of the latest call's arguments.
    Arguments(String),
}

/// Splits output that follows [`CallRules`] into its parts as it arrives.
pub struct CallParser {
    rules: CallRules,
    heads: StopMatcher,
    state: State,
}

enum State {
    Text(StopMatcher),
    BeforeCall,
    Arguments(JsonNesting),
}

impl CallParser {
    pub fn new(rules: CallRules) -> Self {
        let heads =
            StopMatcher::new(rules.functions.iter().map(|it| rules.format.call_head(&it.name)).collect());
        let state = match rules.format.markers() {
            _ if !rules.allow_text => State::BeforeCall,
            [] => State::Text(heads.clone()),
            markers => State::Text(StopMatcher::new(markers.iter().map(|&marker| marker.into()).collect())),
        };
        Self { rules, heads, state }
    }

    /// A special token is no part of the text, but may be the marker that starts the calls.
    pub fn push_special(&mut self, token: &str) -> Option<ReplyPart> {
        if !self.rules.format.markers().contains(&token) {
            return None;
        }
        let held = self.finish();
        self.state = State::BeforeCall;
        held
    }

    pub fn push(&mut self, mut text: &str) -> Vec<ReplyPart> {
        let mut parts = Vec::new();
        while !text.is_empty() {
            let found = match &mut self.state {
                State::Text(openings) => {
                    let scan = openings.push(text);
                    parts.extend((!scan.cleared.is_empty()).then_some(ReplyPart::Text(scan.cleared)));
                    scan.found
                }
                State::BeforeCall => self.heads.push(text).found,
                State::Arguments(nesting) => {
                    let end = text.bytes().position(|byte| nesting.ends_with(byte)).map(|at| at + 1);
                    let (arguments, rest) = text.split_at(end.unwrap_or(text.len()));
                    parts.push(ReplyPart::Arguments(arguments.into()));
                    if end.is_some() {
                        self.state = State::BeforeCall;
                    }
                    text = rest;
                    continue;
                }
            };
            let Some(found) = found else { break };
            text = &text[found.end..];
            let called =
                self.rules.functions.iter().find(|it| self.rules.format.call_head(&it.name) == found.stop);
            parts.extend(called.map(|function| ReplyPart::Call { name: function.name.clone() }));
            self.state = called.map_or(State::BeforeCall, |_| State::Arguments(JsonNesting::default()));
        }
        parts
    }

    /// Text that was held back because it looked like the start of a call.
    pub fn finish(&mut self) -> Option<ReplyPart> {
        let State::Text(openings) = &mut self.state else { return None };
        Some(openings.finish()).filter(|held| !held.is_empty()).map(ReplyPart::Text)
    }
}

/// Finds the end of a JSON object that is known to be well formed.
#[derive(Default)]
struct JsonNesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl JsonNesting {
    fn ends_with(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' => self.escaped = true,
            b'"' => self.in_string = !self.in_string,
            b'{' if !self.in_string => self.depth += 1,
            b'}' if !self.in_string => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}

#[cfg(test)]
mod tests;
