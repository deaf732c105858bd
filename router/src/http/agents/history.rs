//! Gathers blocks into the messages of a chat.

use serde_json::{Map, Value, json};

use crate::http::openai::messages::{Message, for_template};
use crate::http::openai::tools::ToolFields;
use crate::http::server::body::parse;
use crate::text::Conversation;
use crate::types::error::{Result, invalid};

/// In the form of OpenAI's chats.
#[derive(Default)]
pub struct History(Vec<Value>);

/// What a request says of the model's reasoning. Agents send it to any model, so a template may ignore it.
pub struct ReasoningWish {
    pub is_on: Option<bool>,
    pub effort: Option<String>,
}

impl History {
    pub fn add_text(&mut self, role: &str, text: &str) {
        match role {
            "assistant" => append(&mut self.assistant()["content"], text),
            _ => self.0.push(json!({"role": role, "content": text})),
        }
    }

    pub fn add_reasoning(&mut self, text: &str) {
        append(&mut self.assistant()["reasoning_content"], text);
    }

    pub fn add_call(&mut self, id: &str, name: &str, arguments: Value) {
        if let Value::Array(calls) = &mut self.assistant()["tool_calls"] {
            calls.push(json!({"id": id, "function": {"name": name, "arguments": arguments}}));
        }
    }

    pub fn add_result(&mut self, call_id: &str, text: &str) {
        self.0.push(json!({"role": "tool", "tool_call_id": call_id, "content": text}));
    }

    /// `tools` has the fields of a chat's body that concern them.
    pub fn into_conversation(
        self,
        field: &str,
        mut tools: Value,
        reasoning: ReasoningWish,
        mut variables: Map<String, Value>,
    ) -> Result<Conversation> {
        if self.0.is_empty() {
            return Err(invalid(field, "must have at least one message"));
        }
        let wishes = [
            ("enable_thinking", reasoning.is_on.map(Value::from)),
            ("reasoning_effort", reasoning.effort.map(Value::from)),
        ];
        for (name, value) in wishes.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            variables.entry(name).or_insert(value);
        }
        Ok(Conversation {
            messages: for_template(parse::<Vec<Message>>(&self.0.into())?)?,
            tools: ToolFields::read(&mut tools, true)?,
            variables,
            separates_reasoning: true,
            ..Conversation::default()
        })
    }

    /// A turn's reasoning, text and calls are one message.
    fn assistant(&mut self) -> &mut Value {
        if self.0.last().is_none_or(|last| last["role"] != "assistant") {
            self.0.push(json!({"role": "assistant", "tool_calls": []}));
        }
        self.0.last_mut().expect("there is one by now")
    }
}

fn append(to: &mut Value, text: &str) {
    match to {
        Value::String(before) if !before.is_empty() => *before += &format!("\n{text}"),
        _ => *to = text.into(),
    }
}

/// In the form and the order of keys that a chat has, so that either API gives the same prompt.
pub fn function_definition(
    name: String,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
) -> Value {
    let fields = [
        ("name", Some(name.into())),
        ("description", description.map(Value::from)),
        ("parameters", parameters),
        ("strict", strict.filter(|&is_on| is_on).map(Value::from)),
    ];
    let function: Map<_, _> = fields.into_iter().filter_map(|(name, it)| Some((name.into(), it?))).collect();
    json!({"type": "function", "function": function})
}

/// A string, or a list of parts whose type is among `types` and that each have a `text`.
pub fn text_of(field: &str, content: &Value, types: &[&str]) -> Result<String> {
    let read = |part: &Value| {
        let kind = part["type"].as_str().unwrap_or_default();
        if !types.contains(&kind) {
            return Err(invalid(
                field,
                format!("has a part of the type '{kind:.40}', but only text is supported"),
            ));
        }
        let text = part["text"].as_str().or(part["refusal"].as_str());
        text.map(String::from).ok_or_else(|| invalid(field, "must have `text` in each part"))
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => Ok(parts.iter().map(read).collect::<Result<Vec<_>>>()?.join("\n")),
        _ => Err(invalid(field, "must be a string or a list of parts")),
    }
}

pub fn string_in<'a>(field: &str, item: &'a Value, name: &str) -> Result<&'a str> {
    item[name].as_str().ok_or_else(|| invalid(&format!("{field}.{name}"), "is required, as a string"))
}
