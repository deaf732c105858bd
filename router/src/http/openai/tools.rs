//! The functions that a chat offers, and which of them the model may call.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::error::{ErrorKind, Result, invalid};
use crate::http::controls::check_entries;
use crate::text::{CallFormat, CallRules, Function, to_python_json};

const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 128;

#[derive(Deserialize, ToSchema)]
pub struct ToolFields {
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    /// False allows one call at most.
    parallel_tool_calls: Option<bool>,
    /// Not served: use `tools`.
    functions: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct Tool {
    #[serde(rename = "type")]
    _type: Option<ToolType>,
    function: FunctionDefinition,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ToolType {
    Function,
}

/// Its other fields, such as `description`, go to the chat template as they are.
#[derive(Deserialize, ToSchema)]
struct FunctionDefinition {
    name: String,
    /// The JSON Schema of an object.
    #[schema(value_type = Option<Object>)]
    parameters: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = r#"expected auto, none, required or {"type": "function", "function": {"name": "..."}}"#
)]
enum ToolChoice {
    /// `auto`, `none`, `required` or a function's name.
    Word(String),
    Named {
        function: FunctionName,
    },
}

#[derive(Deserialize, ToSchema)]
struct FunctionName {
    name: String,
}

impl ToolFields {
    /// `None` if no call may be made.
    pub fn into_rules(self, template: &str) -> Result<Option<CallRules>> {
        if self.functions.is_some() {
            return Err(invalid("functions", "is not supported. Use `tools`"));
        }
        let mut functions = read_functions(self.tools.unwrap_or_default())?;
        let mut allow_several = self.parallel_tool_calls != Some(false);
        let allow_text = match self.tool_choice.unwrap_or(ToolChoice::Word("auto".into())) {
            ToolChoice::Word(word) if word == "none" || (word == "auto" && functions.is_empty()) => {
                return Ok(None);
            }
            ToolChoice::Word(word) if word == "auto" || word == "required" => word == "auto",
            ToolChoice::Word(name) | ToolChoice::Named { function: FunctionName { name } } => {
                functions.retain(|function| function.name == name);
                allow_several = false;
                false
            }
        };
        if functions.is_empty() {
            let complaint = "must be auto, none or, with `tools`, required or one of their functions";
            return Err(ErrorKind::Tool.in_field("tool_choice", complaint));
        }
        Ok(Some(CallRules {
            format: CallFormat::of_template(template),
            functions,
            allow_text,
            allow_several,
        }))
    }
}

fn read_functions(tools: Vec<Tool>) -> Result<Vec<Function>> {
    if !tools.is_empty() {
        check_entries("tools", tools.len(), MAX_TOOLS)?;
    }
    let mut functions: Vec<Function> = Vec::new();
    for (index, Tool { function: FunctionDefinition { name, parameters }, .. }) in
        tools.into_iter().enumerate()
    {
        let field = |name: &str| format!("tools[{index}].function.{name}");
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || functions.iter().any(|other| other.name == name) {
            return Err(invalid(
                &field("name"),
                format!("must be unique, and have 1 to {MAX_NAME_BYTES} bytes"),
            ));
        }
        let mut parameters = parameters.unwrap_or_default();
        // A function with no schema takes no arguments, but an object with no `properties` takes any.
        let is_closed = parameters.is_empty() || lists_all_its_properties(&parameters);
        if *parameters.entry("type").or_insert(json!("object")) != "object" {
            return Err(invalid(&field("parameters"), "must have the type object"));
        }
        if is_closed {
            // Otherwise the grammar would let the model invent arguments.
            parameters.entry("additionalProperties").or_insert(json!(false));
        }
        functions.push(Function { index, name, parameters });
    }
    Ok(functions)
}

fn lists_all_its_properties(schema: &Map<String, Value>) -> bool {
    let is_listed =
        |name: &Value| name.as_str().and_then(|name| schema.get("properties")?.get(name)).is_some();
    let required = schema.get("required").and_then(Value::as_array);
    schema.contains_key("properties")
        && required.into_iter().flatten().all(is_listed)
        && !["$ref", "allOf", "anyOf", "oneOf", "minProperties"].iter().any(|key| schema.contains_key(*key))
}

/// For a model whose chat template does not show it the tools.
pub fn describe_tools(tools: &[Value], format: CallFormat) -> String {
    let functions: Vec<String> = tools.iter().map(|tool| to_python_json(&tool["function"])).collect();
    let (functions, head) = (functions.join("\n"), format.call_head("NAME"));
    format!("You can call these functions:\n{functions}\nTo call one, reply with only {head}{{...}}}}")
}
