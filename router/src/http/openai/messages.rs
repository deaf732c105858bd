//! A chat's history, from OpenAI's form to the one that chat templates expect.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::{Result, invalid};
use crate::text::{CallFormat, to_python_json};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

#[derive(Deserialize, ToSchema)]
pub struct Message {
    /// `system`, `developer`, `user`, `assistant`, `tool`, or another that the template names.
    #[schema(example = "user")]
    role: String,
    content: Option<Content>,
    name: Option<String>,
    reasoning_content: Option<String>,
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

pub fn for_template(messages: Vec<Message>, template: &str) -> Result<Vec<Value>> {
    if messages.is_empty() {
        return Err(invalid("messages", "must have at least one message"));
    }
    messages.into_iter().enumerate().map(|(index, message)| message.for_template(index, template)).collect()
}

/// Adds a paragraph to the last message of the user's or, failing that, to the last of all.
pub fn append_to_last_turn(messages: &mut [Value], paragraph: &str) {
    let last =
        messages.iter().rposition(|message| message["role"] == "user").or(messages.len().checked_sub(1));
    if let Some(Value::String(content)) = last.map(|index| &mut messages[index]["content"]) {
        *content += "\n\n";
        *content += paragraph;
    }
}

impl Message {
    fn for_template(self, index: usize, template: &str) -> Result<Value> {
        let field = |name: &str| format!("messages[{index}].{name}");
        let names =
            |role: &str| ["'", "\""].iter().any(|quote| template.contains(&format!("{quote}{role}{quote}")));
        let role = match self.role.as_str() {
            "developer" if !names("developer") => "system",
            role if ROLES.contains(&role) || (!role.is_empty() && names(role)) => role,
            _ => return Err(invalid(&field("role"), format!("must be one of {}", ROLES.join(", ")))),
        };
        let mut content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                parts.into_iter().map(|part| part.into_text(&field("content"))).collect::<Result<_>>()?
            }
            None => String::new(),
        };
        let mut calls: Vec<Value> =
            self.tool_calls.into_iter().flatten().map(PastCall::for_template).collect();
        if !calls.is_empty() && !template.contains("tool_calls") {
            // The template would drop them, so they are written out as the model wrote them.
            let format = CallFormat::of_template(template);
            for call in calls.drain(..) {
                let head = format.call_head(call["function"]["name"].as_str().unwrap_or_default());
                content += &format!("{head}{}}}", to_python_json(&call["function"]["arguments"]));
            }
        }

        let mut message = json!({"role": role, "content": content});
        let optional = [
            ("name", self.name),
            ("reasoning_content", self.reasoning_content),
            ("tool_call_id", self.tool_call_id),
        ];
        for (key, value) in optional {
            if let Some(value) = value {
                message[key] = value.into();
            }
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        Ok(message)
    }
}

impl ContentPart {
    fn into_text(self, field: &str) -> Result<String> {
        match self.r#type.as_str() {
            "text" => self.text.ok_or_else(|| invalid(field, "must have `text` in each part")),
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
