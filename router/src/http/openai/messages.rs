//! A chat's history, from OpenAI's form to the one that chat templates expect.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::text::{ImageList, ImageSource};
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
    /// `text`, or `image_url` for a model that takes images.
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<ImageUrl>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum ImageUrl {
    Object {
        /// With the scheme http, https or data.
        url: String,
    },
    Bare(String),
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

/// Adds their images to `images`.
pub fn for_template(messages: Vec<Message>, images: &mut ImageList) -> Result<Vec<Value>> {
    if messages.is_empty() {
        return Err(invalid("messages", "must have at least one message"));
    }
    messages.into_iter().enumerate().map(|(index, message)| message.for_template(index, images)).collect()
}

impl Message {
    fn for_template(self, index: usize, images: &mut ImageList) -> Result<Value> {
        let content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                let field = format!("messages[{index}].content");
                let read = |(place, part): (usize, ContentPart)| part.into_text(&field, place, images);
                parts.into_iter().enumerate().map(read).collect::<Result<_>>()?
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
    fn into_text(self, field: &str, place: usize, images: &mut ImageList) -> Result<String> {
        match self.r#type.as_str() {
            "text" | "refusal" => {
                self.text.or(self.refusal).ok_or_else(|| invalid(field, "must have `text` in each part"))
            }
            "image_url" => {
                let field = format!("{field}[{place}].image_url");
                let (ImageUrl::Object { url } | ImageUrl::Bare(url)) =
                    self.image_url.ok_or_else(|| invalid(&field, "is required"))?;
                Ok(images.add(ImageSource::from_url(field, &url)?))
            }
            other => Err(invalid(
                field,
                format!("has a part of the type {other:.40}, but only text and image_url are supported"),
            )),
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
