//! Gathers blocks into the messages of a chat.

use serde_json::{Map, Value, json};

use crate::http::openai::messages::{Message, for_template};
use crate::http::openai::tools::ToolFields;
use crate::http::server::body::parse;
use crate::text::{Conversation, ImageContent, ImageList, ImageSource};
use crate::types::error::{Result, invalid};

/// In the form of OpenAI's chats.
#[derive(Default)]
pub struct History {
    messages: Vec<Value>,
    images: ImageList,
}

/// A text, or the mark of an image.
pub enum Part {
    Text(String),
    Image(String),
}

/// What a request says of the model's reasoning. Agents send it to any model, so a template may ignore it.
pub struct ReasoningWish {
    pub is_on: Option<bool>,
    pub effort: Option<String>,
}

impl History {
    pub fn add_text(&mut self, role: &str, text: &str) {
        match role {
            "assistant" => append(&mut self.assistant()["content"], text),
            _ => self.messages.push(json!({"role": role, "content": text})),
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
        self.messages.push(json!({"role": "tool", "tool_call_id": call_id, "content": text}));
    }

    /// From an `input_image` part of OpenAI's, or an `image` block of Anthropic's.
    pub fn add_image(&mut self, field: &str, part: &Value) -> Result<Part> {
        let (source, within) = (&part["source"], format!("{field}.source"));
        let image = match (part["type"] == "image").then(|| string_in(&within, source, "type")).transpose()? {
            None if part["image_url"].is_null() && !part["file_id"].is_null() => {
                return Err(invalid(
                    &format!("{field}.file_id"),
                    "cannot be used: Graft stores no files. Send `image_url`",
                ));
            }
            None => {
                ImageSource::from_url(format!("{field}.image_url"), string_in(field, part, "image_url")?)?
            }
            Some("url") => {
                ImageSource::from_url(format!("{within}.url"), string_in(&within, source, "url")?)?
            }
            Some("base64") => ImageSource {
                content: ImageContent::Base64(string_in(&within, source, "data")?.into()),
                field: format!("{within}.data"),
            },
            Some(_) => {
                return Err(invalid(
                    &format!("{within}.type"),
                    "must be base64 or url: Graft stores no files",
                ));
            }
        };
        Ok(Part::Image(self.images.add(image)))
    }

    /// A string, or a list of parts whose type is among `types`. Each is an image or has a `text`.
    pub fn text_of(&mut self, field: &str, content: &Value, types: &[&str]) -> Result<String> {
        let read = |(index, part): (usize, &Value)| {
            let kind = part["type"].as_str().unwrap_or_default();
            if !types.contains(&kind) {
                let complaint =
                    format!("has a part of the type '{kind:.40}', but takes only {}", types.join(", "));
                return Err(invalid(field, complaint));
            }
            if kind.ends_with("image") {
                return self.add_image(&format!("{field}[{index}]"), part);
            }
            let text = part["text"].as_str().or(part["refusal"].as_str());
            text.map(|text| Part::Text(text.into()))
                .ok_or_else(|| invalid(field, "must have `text` in each part"))
        };
        match content {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text.clone()),
            Value::Array(parts) => Ok(join(&parts.iter().enumerate().map(read).collect::<Result<Vec<_>>>()?)),
            _ => Err(invalid(field, "must be a string or a list of parts")),
        }
    }

    /// `tools` has the fields of a chat's body that concern them.
    pub fn into_conversation(
        mut self,
        field: &str,
        mut tools: Value,
        reasoning: ReasoningWish,
        mut variables: Map<String, Value>,
    ) -> Result<Conversation> {
        if self.messages.is_empty() {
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
            messages: for_template(parse::<Vec<Message>>(&self.messages.into())?, &mut self.images)?,
            images: self.images,
            tools: ToolFields::read(&mut tools, true)?,
            variables,
            separates_reasoning: true,
            ..Conversation::default()
        })
    }

    /// A turn's reasoning, text and calls are one message.
    fn assistant(&mut self) -> &mut Value {
        if self.messages.last().is_none_or(|last| last["role"] != "assistant") {
            self.messages.push(json!({"role": "assistant", "tool_calls": []}));
        }
        self.messages.last_mut().expect("there is one by now")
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

/// With a line break between two texts. What surrounds an image is the template's to say.
pub fn join(parts: &[Part]) -> String {
    let mut joined = String::new();
    for (index, part @ (Part::Text(text) | Part::Image(text))) in parts.iter().enumerate() {
        if let (Part::Text(_), Some(Part::Text(_))) = (part, parts[..index].last()) {
            joined.push('\n');
        }
        joined += text;
    }
    joined
}

pub fn string_in<'a>(field: &str, item: &'a Value, name: &str) -> Result<&'a str> {
    item[name].as_str().ok_or_else(|| invalid(&format!("{field}.{name}"), "is required, as a string"))
}
