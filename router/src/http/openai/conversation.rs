//! The fields that decide a chat's prompt.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::messages::{Message, for_template};
use super::request::Settings;
use super::tools::ToolFields;
use crate::http::server::body::JsonBody;
use crate::text::{Conversation, ImageList, Tools};
use crate::types::error::{Result, invalid};

const REASONING_EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Deserialize, ToSchema)]
pub struct ConversationFields {
    #[schema(min_items = 1)]
    messages: Vec<Message>,
    /// Follows the last user message, when there are tools.
    tool_prompt: Option<String>,
    /// For templates that need one, such as ShieldGemma's.
    guideline: Option<String>,
    /// Further variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// The model goes on with the last message, and starts no new one.
    continue_final_message: Option<bool>,
    /// Whether the prompt ends with the start of the assistant's turn. The default is true.
    add_generation_prompt: Option<bool>,
    /// For templates that read it or `enable_thinking`, which `none` turns off.
    reasoning_effort: Option<String>,
    /// For templates that show them, each with a `title` and a `text`.
    #[schema(value_type = Option<Vec<Object>>)]
    documents: Option<Vec<Value>>,
}

/// From a body with these fields and [`ToolFields`].
pub fn read_conversation(body: &mut JsonBody, settings: &Settings) -> Result<Conversation> {
    let fields: ConversationFields = body.parse()?;
    let tools = ToolFields::read(&mut body.json, !settings.openai.exclude_tools_when_tool_choice_none)?;
    check_effort("reasoning_effort", fields.reasoning_effort.as_deref())?;
    let mut variables = fields.chat_template_kwargs.unwrap_or_default();
    variables.extend(fields.guideline.map(|guideline| ("guideline".into(), guideline.into())));
    variables.extend(fields.add_generation_prompt.map(|adds| ("add_generation_prompt".into(), adds.into())));
    let is_set = |name| variables.get(name) == Some(&Value::Bool(true));
    let continues_final_message = fields.continue_final_message.unwrap_or(is_set("continue_final_message"));
    if continues_final_message && is_set("add_generation_prompt") {
        return Err(invalid("add_generation_prompt", "must be false with `continue_final_message`"));
    }
    let mut images = ImageList::default();
    Ok(Conversation {
        messages: for_template(fields.messages, &mut images)?,
        images,
        tools: tools.map(|tools| Tools { prompt: fields.tool_prompt, ..tools }),
        variables,
        reasoning_effort: fields.reasoning_effort,
        documents: fields.documents,
        continues_final_message,
        separates_reasoning: true,
    })
}

pub fn check_effort(field: &str, effort: Option<&str>) -> Result<()> {
    if effort.is_some_and(|effort| !REASONING_EFFORTS.contains(&effort)) {
        return Err(invalid(field, format!("must be one of {}", REASONING_EFFORTS.join(", "))));
    }
    Ok(())
}
