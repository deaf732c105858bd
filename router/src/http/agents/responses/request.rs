//! From the Responses API's items and settings to a job.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::http::agents::history::{History, ReasoningWish, function_definition, string_in};
use crate::http::fields::controls::count;
use crate::http::fields::response_format::{ResponseFormat, only_one};
use crate::http::openai::conversation::check_effort;
use crate::http::openai::request::{Settings, SharedFields};
use crate::http::server::caller::Caller;
use crate::inference::{FieldNames, Job};
use crate::types::error::{Result, invalid};

const PARTS: [&str; 5] = ["input_text", "input_image", "output_text", "text", "refusal"];

#[derive(Deserialize, ToSchema)]
pub struct ResponsesRequest {
    #[serde(flatten)]
    pub shared: SharedFields,
    /// A user's text, or a list of `message`, `function_call`, `function_call_output` and `reasoning` items.
    input: Value,
    /// A system message that comes first.
    instructions: Option<String>,
    #[schema(minimum = 1)]
    max_output_tokens: Option<i64>,
    tools: Option<Vec<ResponsesTool>>,
    /// `auto`, `none`, `required`, or `{"type": "function", "name": ...}`.
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    text: Option<TextSettings>,
    reasoning: Option<ReasoningSettings>,
    /// `message.output_text.logprobs` adds those.
    include: Option<Vec<String>>,
    #[schema(minimum = 0)]
    top_logprobs: Option<i64>,
    /// Further variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
struct ResponsesTool {
    /// Only `function` is served.
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct TextSettings {
    format: Option<ResponseFormat>,
}

#[derive(Deserialize, ToSchema)]
struct ReasoningSettings {
    effort: Option<String>,
}

impl ResponsesRequest {
    /// With the number of top logprobs, if logprobs are wanted.
    pub fn into_job(self, settings: &Settings, caller: Caller) -> Result<(Job, Option<usize>)> {
        let effort = self.reasoning.and_then(|reasoning| reasoning.effort);
        check_effort("reasoning.effort", effort.as_deref())?;
        let reasoning = ReasoningWish { is_on: effort.as_ref().map(|effort| effort != "none"), effort };
        let tools = read_tools(self.tools.unwrap_or_default(), self.tool_choice, self.parallel_tool_calls)?;
        let variables = self.chat_template_kwargs.unwrap_or_default();
        let history = read_input(self.instructions, &self.input)?;
        let conversation = history.into_conversation("input", tools, reasoning, variables)?;

        let max_tokens = count("max_output_tokens", self.max_output_tokens.or(self.shared.max_tokens), 1..)?;
        let mut job = self.shared.into_chat_job(settings, caller, conversation)?;
        job.limit_output(max_tokens);
        job.fields = FieldNames { input: "input", max_new_tokens: "max_output_tokens" };
        let format =
            self.text.and_then(|text| text.format).map(|format| format.into_constraint("text.format"));
        job.constraint = only_one(format.into_iter().chain([Ok(job.constraint.take())]))?;

        let top_logprobs = count("top_logprobs", self.top_logprobs, settings.logprob_counts())?;
        let is_included = self.include.iter().flatten().any(|it| it == "message.output_text.logprobs");
        let logprobs = top_logprobs.filter(|&count| count > 0).or(is_included.then_some(0));
        job.sampling.top_logprobs = logprobs.unwrap_or(0) as u32;
        job.sampling.raw_logprobs = logprobs.is_some() && settings.reports_raw_logprobs();
        Ok((job, logprobs))
    }
}

fn read_input(instructions: Option<String>, input: &Value) -> Result<History> {
    let mut history = History::default();
    if let Some(text) = instructions.filter(|text| !text.is_empty()) {
        history.add_text("system", &text);
    }
    match input {
        Value::String(text) => history.add_text("user", text),
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                read_item(&mut history, &format!("input[{index}]"), item)?;
            }
        }
        _ => return Err(invalid("input", "must be a string or a list of items")),
    }
    Ok(history)
}

fn read_item(history: &mut History, field: &str, item: &Value) -> Result<()> {
    let string = |name| string_in(field, item, name);
    let mut text = |name, types: &[&str]| history.text_of(&format!("{field}.{name}"), &item[name], types);
    match item["type"].as_str().unwrap_or("message") {
        "message" => {
            let (role, content) = (string("role")?, text("content", &PARTS)?);
            history.add_text(role, &content);
        }
        "function_call" => history.add_call(string("call_id")?, string("name")?, item["arguments"].clone()),
        "function_call_output" => {
            let (id, output) = (string("call_id")?, text("output", &PARTS)?);
            history.add_result(id, &output);
        }
        "reasoning" => {
            let texts = [text("content", &["reasoning_text"])?, text("summary", &["summary_text"])?];
            texts.iter().filter(|text| !text.is_empty()).take(1).for_each(|text| history.add_reasoning(text));
        }
        other => {
            let complaint = format!(
                "must be message, function_call, function_call_output or reasoning, but is '{other:.40}'"
            );
            return Err(invalid(&format!("{field}.type"), complaint));
        }
    }
    Ok(())
}

/// As a chat has them.
fn read_tools(tools: Vec<ResponsesTool>, choice: Option<Value>, parallel: Option<bool>) -> Result<Value> {
    let read = |(index, tool): (usize, ResponsesTool)| match (tool.r#type.as_str(), tool.name) {
        ("function", Some(name)) => {
            Ok(function_definition(name, tool.description, tool.parameters, tool.strict))
        }
        ("function", None) => {
            Err(invalid(&format!("tools[{index}].name"), "is required, with no `function` around it"))
        }
        _ => Err(invalid(
            &format!("tools[{index}].type"),
            "must be function, since Graft runs no tools itself",
        )),
    };
    let tools = tools.into_iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;
    let choice = match choice.unwrap_or_default() {
        named if named["type"] == "function" => json!({"function": {"name": named["name"]}}),
        word @ (Value::Null | Value::String(_)) => word,
        _ => return Err(invalid("tool_choice", "must be auto, none, required or one function")),
    };
    Ok(json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}))
}
