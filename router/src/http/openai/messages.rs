//! A chat's history, from OpenAI's form to the one that chat templates expect.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::types::error::{Result, invalid};

#[derive(Deserialize, ToSchema)]
pub struct Message {
    /// `system`, `developer`, `user`, `assistant`, `tool`, or another that the template knows.
    #[schema(example = "user")]
    role: String,
    content: Option<Content>,
    name: Option<String>,
    /// Stands for a `content` of null.
    refusal: Option<String>,
    reasoning_content: Option<String>,
    /// Other names for `reasoning_content`.
    reasoning: Option<String>,
    thinking: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = r#"expected a string, or a list of parts like {"type": "text", "text": "..."}"#
)]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
struct ContentPart {
    /// Only `text` is served.
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct PastCall {
    id: Option<String>,
    function: PastFunction,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// A JSON object, or its text.
    arguments: Option<Value>,
}

pub fn for_template(messages: Vec<Message>) -> Result<Vec<Value>> {
    if messages.is_empty() {
        return Err(invalid("messages", "must have at least one message"));
    }
    messages.into_iter().enumerate().map(|(index, message)| message.for_template(index)).collect()
}

impl Message {
    fn for_template(self, index: usize) -> Result<Value> {
        let content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                let field = format!("messages[{index}].content");
                parts.into_iter().map(|part| part.into_text(&field)).collect::<Result<_>>()?
            }
            None => self.refusal.unwrap_or_default(),
        };
        let mut message = json!({"role": self.role, "content": content});
        // Templates read it under either name, so transformers gives them both.
        let reasoning = self.reasoning_content.or(self.thinking).or(self.reasoning.clone());
        let optional = [
            ("name", self.name),
            ("thinking", reasoning.clone()),
            ("reasoning_content", reasoning),
            ("reasoning", self.reasoning),
            ("tool_call_id", self.tool_call_id),
        ];
        for (key, value) in optional {
            if let Some(value) = value {
                message[key] = value.into();
            }
        }
        if let Some(calls) = self.tool_calls.filter(|calls| !calls.is_empty()) {
            message["tool_calls"] = calls.into_iter().map(PastCall::for_template).collect();
        }
        Ok(message)
    }
}

impl ContentPart {
    fn into_text(self, field: &str) -> Result<String> {
        match self.r#type.as_str() {
            "text" | "refusal" => {
                self.text.or(self.refusal).ok_or_else(|| invalid(field, "must have `text` in each part"))
            }
            other => {
                Err(invalid(field, format!("has a part of the type {other:.40}, but only text is supported")))
            }
        }
    }
}

impl PastCall {
    /// Templates take the arguments as an object, where OpenAI has its text.
    fn for_template(self) -> Value {
        let arguments = match self.function.arguments {
            Some(Value::String(text)) if !text.is_empty() => {
                serde_json::from_str(&text).unwrap_or(Value::String(text))
            }
            Some(Value::String(_)) | None => json!({}),
            Some(other) => other,
        };
        let mut call =
            json!({"type": "function", "function": {"name": self.function.name, "arguments": arguments}});
        if let Some(id) = self.id {
            call["id"] = id.into();
        }
        call
    }
}
