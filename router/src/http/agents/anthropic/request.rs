//! From Anthropic's messages and settings to a job.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::http::agents::history::{History, Part, ReasoningWish, function_definition, join, string_in};
use crate::http::fields::adapter::AdapterFields;
use crate::http::fields::controls::{checked_stops, count};
use crate::http::fields::response_format::{ResponseFormat, only_one};
use crate::http::openai::conversation::check_effort;
use crate::http::openai::request::{Settings, SharedFields};
use crate::http::server::caller::Caller;
use crate::inference::{FieldNames, Job};
use crate::text::Conversation;
use crate::types::error::{Result, invalid};

#[derive(Deserialize, ToSchema)]
pub struct MessagesRequest {
    #[serde(flatten)]
    pub shared: SharedFields,
    #[serde(flatten)]
    prompt: PromptFields,
    stop_sequences: Option<Vec<String>>,
}

#[derive(Deserialize, ToSchema)]
pub struct CountRequest {
    pub model: Option<String>,
    #[serde(flatten)]
    pub adapter: AdapterFields,
    #[serde(flatten)]
    pub prompt: PromptFields,
}

#[derive(Deserialize, ToSchema)]
pub struct PromptFields {
    /// If the last is the assistant's, the model goes on with it.
    messages: Vec<Turn>,
    /// A string, or a list of text blocks.
    system: Option<Value>,
    tools: Option<Vec<AnthropicTool>>,
    tool_choice: Option<AnthropicToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// Further variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
struct Turn {
    role: String,
    /// A string, or a list of `text`, `image`, `thinking`, `tool_use` and `tool_result` blocks.
    content: Value,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicTool {
    /// Only `custom` is served.
    r#type: Option<String>,
    name: String,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicToolChoice {
    r#type: ToolChoiceType,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ToolChoiceType {
    Auto,
    Any,
    Tool,
    None,
}

#[derive(Deserialize, ToSchema)]
struct Thinking {
    /// `enabled`, `adaptive` or `disabled`.
    r#type: String,
    budget_tokens: Option<i64>,
}

#[derive(Default, Deserialize, ToSchema)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<ResponseFormat>,
}

impl MessagesRequest {
    pub fn into_job(mut self, settings: &Settings, caller: Caller) -> Result<Job> {
        let max_tokens = count("max_tokens", self.shared.max_tokens, 1..)?;
        let budget = self.prompt.thinking.as_ref().and_then(|thinking| thinking.budget_tokens);
        let budget = count("thinking.budget_tokens", budget, 0..=i64::from(u32::MAX))?;
        let format = self.prompt.output_config.as_mut().and_then(|config| config.format.take());
        let mut job = self.shared.into_chat_job(settings, caller, self.prompt.into_conversation()?)?;
        // As with Anthropic, the output stops at the context's end if `max_tokens` lies beyond it.
        job.max_new_tokens = max_tokens.or(job.max_new_tokens);
        job.fields = FieldNames { input: "messages", max_new_tokens: "max_tokens" };
        job.thinking_budget =
            budget.map(|tokens| (tokens as u32, "thinking.budget_tokens")).or(job.thinking_budget);
        let stops = [self.stop_sequences.unwrap_or_default(), job.output.stops].concat();
        job.output.stops = checked_stops(stops, settings.limits.max_stop_sequences)?;
        let format = format.map(|format| format.into_constraint("output_config.format"));
        job.constraint = only_one(format.into_iter().chain([Ok(job.constraint.take())]))?;
        Ok(job)
    }
}

impl PromptFields {
    pub fn into_conversation(self) -> Result<Conversation> {
        let mut history = History::default();
        let system = history.text_of("system", &self.system.unwrap_or_default(), &["text"])?;
        if !system.is_empty() {
            history.add_text("system", &system);
        }
        for (index, turn) in self.messages.iter().enumerate() {
            read_turn(&mut history, &format!("messages[{index}].content"), turn)?;
        }
        let effort = self.output_config.unwrap_or_default().effort;
        check_effort("output_config.effort", effort.as_deref())?;
        let is_on = self.thinking.map(|thinking| match thinking.r#type.as_str() {
            "enabled" | "adaptive" => Ok(true),
            "disabled" => Ok(false),
            _ => Err(invalid("thinking.type", "must be enabled, adaptive or disabled")),
        });
        let reasoning = ReasoningWish { is_on: is_on.transpose()?, effort };
        let tools = read_tools(self.tools.unwrap_or_default(), self.tool_choice)?;
        let variables = self.chat_template_kwargs.unwrap_or_default();
        let mut conversation = history.into_conversation("messages", tools, reasoning, variables)?;
        conversation.continues_final_message =
            self.messages.last().is_some_and(|last| last.role == "assistant");
        Ok(conversation)
    }
}

fn read_turn(history: &mut History, field: &str, Turn { role, content }: &Turn) -> Result<()> {
    let Value::Array(blocks) = content else {
        let text = history.text_of(field, content, &[])?;
        history.add_text(role, &text);
        return Ok(());
    };
    // Results must follow their calls at once, so the turn's text comes after them.
    let mut parts = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        let field = format!("{field}[{index}]");
        let string = |name| string_in(&field, block, name);
        match string("type")? {
            "text" => parts.push(Part::Text(string("text")?.into())),
            "image" => parts.push(history.add_image(&field, block)?),
            "thinking" => history.add_reasoning(string("thinking")?),
            // Only the model that wrote it can read it.
            "redacted_thinking" => {}
            "tool_use" => history.add_call(string("id")?, string("name")?, block["input"].clone()),
            "tool_result" => {
                let text =
                    history.text_of(&format!("{field}.content"), &block["content"], &["text", "image"])?;
                // Templates have no other way to show a failure.
                let mark = if block["is_error"] == true { "Error: " } else { "" };
                history.add_result(string("tool_use_id")?, &format!("{mark}{text}"));
            }
            other => {
                let complaint =
                    format!("must be text, image, thinking, tool_use or tool_result, but is '{other:.40}'");
                return Err(invalid(&format!("{field}.type"), complaint));
            }
        }
    }
    if !parts.is_empty() {
        history.add_text(role, &join(&parts));
    }
    Ok(())
}

/// As a chat has them.
fn read_tools(tools: Vec<AnthropicTool>, choice: Option<AnthropicToolChoice>) -> Result<Value> {
    let read = |(index, tool): (usize, AnthropicTool)| match tool.r#type.as_deref() {
        None | Some("custom") => {
            Ok(function_definition(tool.name, tool.description, tool.input_schema, tool.strict))
        }
        _ => {
            Err(invalid(&format!("tools[{index}].type"), "must be custom, with an `input_schema` of its own"))
        }
    };
    let tools = tools.into_iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
    let parallel = choice.as_ref().map(|choice| choice.disable_parallel_tool_use != Some(true));
    let choice = match choice.map(|choice| (choice.r#type, choice.name)) {
        None | Some((ToolChoiceType::Auto, _)) => json!("auto"),
        Some((ToolChoiceType::Any, _)) => json!("required"),
        Some((ToolChoiceType::None, _)) => json!("none"),
        Some((ToolChoiceType::Tool, Some(name))) => json!({"function": {"name": name}}),
        Some((ToolChoiceType::Tool, None)) => return Err(invalid("tool_choice.name", "is required")),
    };
    Ok(json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}))
}
