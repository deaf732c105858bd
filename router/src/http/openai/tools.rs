//! The functions that a chat offers, and which of them the model may call.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::http::fields::controls::check_entries;
use crate::http::server::body::parse;
use crate::text::{CallChoice, Function, Tools};
use crate::types::error::{ErrorKind, Result, invalid};

const MAX_TOOLS: usize = 128;
const MAX_NAME_BYTES: usize = 128;

#[derive(Deserialize, ToSchema)]
pub struct ToolFields {
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    /// False allows one call at most.
    parallel_tool_calls: Option<bool>,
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
    /// Refuses a schema that cannot be enforced in full.
    strict: Option<bool>,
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
    /// From a body in the form of a chat's. With `none`, the model may still be shown the tools.
    pub fn read(body: &mut Value, shows_unusable: bool) -> Result<Option<Tools>> {
        let choice = parse::<Self>(body)?.into_choice()?;
        let definitions = body["tools"].as_array_mut().map(std::mem::take).unwrap_or_default();
        let is_shown = choice.is_some() || (shows_unusable && !definitions.is_empty());
        Ok(is_shown.then_some(Tools { definitions, choice, prompt: None }))
    }

    /// `None` if no call may be made.
    fn into_choice(self) -> Result<Option<CallChoice>> {
        let mut functions = read_functions(self.tools.unwrap_or_default())?;
        let mut allows_several = self.parallel_tool_calls != Some(false);
        let is_required = match self.tool_choice.unwrap_or(ToolChoice::Word("auto".into())) {
            ToolChoice::Word(word) if word == "none" || (word == "auto" && functions.is_empty()) => {
                return Ok(None);
            }
            ToolChoice::Word(word) if word == "auto" || word == "required" => word == "required",
            ToolChoice::Word(name) | ToolChoice::Named { function: FunctionName { name } } => {
                functions.retain(|function| function.name == name);
                allows_several = false;
                true
            }
        };
        if functions.is_empty() {
            let complaint = "must be auto, none or, with `tools`, required or one of their functions";
            return Err(ErrorKind::Tool.in_field("tool_choice", complaint));
        }
        Ok(Some(CallChoice { functions, is_required, allows_several }))
    }
}

fn read_functions(tools: Vec<Tool>) -> Result<Vec<Function>> {
    if !tools.is_empty() {
        check_entries("tools", tools.len(), MAX_TOOLS)?;
    }
    let mut functions: Vec<Function> = Vec::new();
    for (index, Tool { function: FunctionDefinition { name, parameters, strict }, .. }) in
        tools.into_iter().enumerate()
    {
        let field = |name: &str| format!("tools[{index}].function.{name}");
        if !(1..=MAX_NAME_BYTES).contains(&name.len())
            || name.trim() != name
            || functions.iter().any(|other| other.name == name)
        {
            return Err(invalid(
                &field("name"),
                format!(
                    "must be unique, and have 1 to {MAX_NAME_BYTES} bytes with no white space at either end"
                ),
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
        functions.push(Function {
            index,
            name,
            parameters: parameters.into(),
            is_strict: strict == Some(true),
        });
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
