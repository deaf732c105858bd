//! How a request asks for structured output, in either API.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::text::{Constraint, Shape};
use crate::types::error::{Result, invalid};

#[derive(Deserialize, ToSchema)]
pub struct ResponseFormat {
    r#type: FormatType,
    /// A JSON Schema, or a string that holds one. Without it, any JSON object is allowed.
    schema: Option<Value>,
    /// huggingface_hub's name for `schema`.
    value: Option<Value>,
    /// OpenAI's place for the schema.
    json_schema: Option<NamedSchema>,
    /// For the type `regex`. The whole output matches it.
    regex: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    #[serde(alias = "json")]
    JsonObject,
    JsonSchema,
    Regex,
}

#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    schema: Option<Value>,
}

/// The same wish, as vLLM, SGLang and llama.cpp spell it on OpenAI's routes.
#[derive(Deserialize, ToSchema)]
pub struct ConstraintFields {
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    json_schema: Option<Value>,
    regex: Option<String>,
}

/// Only one may be set.
#[derive(Default, Deserialize, ToSchema)]
struct StructuredOutputs {
    /// A JSON Schema, or a string that holds one.
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    /// The output is one of these.
    choice: Option<Vec<String>>,
    /// In Lark or GBNF.
    grammar: Option<String>,
}

impl ResponseFormat {
    /// `field` is where the request has it.
    pub fn into_constraint(self, field: &'static str) -> Result<Option<Constraint>> {
        let inner = |name: &str| format!("{field}.{name}");
        let names_a_schema = self.json_schema.is_some();
        let schema = self.json_schema.and_then(|named| named.schema).or(self.schema).or(self.value);
        let shape = match (self.r#type, schema) {
            (FormatType::Text, _) => return Ok(None),
            (FormatType::Regex, schema) => {
                let pattern = self.regex.or_else(|| schema?.as_str().map(str::to_owned));
                Shape::Regex(pattern.ok_or_else(|| invalid(&inner("regex"), "is required"))?)
            }
            (FormatType::JsonSchema, None) => {
                return Err(invalid(&inner("json_schema.schema"), "is required for the type json_schema"));
            }
            (FormatType::JsonObject, None) if names_a_schema => {
                return Err(invalid(&inner("json_schema.schema"), "is required in `json_schema`"));
            }
            (_, schema) => read_schema(&inner("schema"), schema.unwrap_or_else(any_object))?,
        };
        Ok(Some(Constraint { field, shape }))
    }
}

impl ConstraintFields {
    pub fn into_constraint(self) -> Result<Option<Constraint>> {
        let structured = self.structured_outputs.unwrap_or_default();
        let schemas = [
            ("structured_outputs.json", structured.json),
            (
                "structured_outputs.json_object",
                structured.json_object.filter(|&is_on| is_on).map(|_| any_object()),
            ),
            ("guided_json", self.guided_json),
            ("json_schema", self.json_schema),
        ];
        let patterns = [
            ("structured_outputs.regex", structured.regex),
            ("guided_regex", self.guided_regex),
            ("regex", self.regex),
        ];
        let choices =
            [("structured_outputs.choice", structured.choice), ("guided_choice", self.guided_choice)];
        let grammars =
            [("structured_outputs.grammar", structured.grammar), ("guided_grammar", self.guided_grammar)];
        let shapes = (schemas.into_iter().filter_map(|(field, it)| Some((field, read_schema(field, it?)))))
            .chain(patterns.into_iter().filter_map(|(field, it)| Some((field, Ok(Shape::Regex(it?))))))
            .chain(grammars.into_iter().filter_map(|(field, it)| Some((field, Ok(Shape::Grammar(it?))))))
            .chain(choices.into_iter().filter_map(|(field, it)| Some((field, read_choices(field, it?)))));
        let format = self.response_format.map(|format| format.into_constraint("response_format"));
        only_one(
            format
                .into_iter()
                .chain(shapes.map(|(field, shape)| Ok(Some(Constraint { field, shape: shape? })))),
        )
    }
}

pub fn only_one(given: impl Iterator<Item = Result<Option<Constraint>>>) -> Result<Option<Constraint>> {
    let mut given = given.filter_map(Result::transpose);
    match (given.next().transpose()?, given.next().transpose()?) {
        (Some(first), Some(second)) => {
            Err(invalid(second.field, format!("must be null when `{}` is set", first.field)))
        }
        (first, _) => Ok(first),
    }
}

fn any_object() -> Value {
    json!({"type": "object"})
}

fn read_schema(field: &str, schema: Value) -> Result<Shape> {
    let mut schema = match schema {
        Value::String(text) => serde_json::from_str(&text).unwrap_or_default(),
        Value::Bool(true) => json!({}),
        other => other,
    };
    // OpenAI's wrapper, in the place of a schema, would be one that allows anything.
    let is_wrapper_key = |key: &String| ["name", "description", "strict", "schema"].contains(&key.as_str());
    if schema.as_object().is_some_and(|keys| keys.contains_key("schema") && keys.keys().all(is_wrapper_key)) {
        schema = schema["schema"].take();
    }
    let schema = Some(schema).filter(Value::is_object).map(Shape::JsonSchema);
    schema.ok_or_else(|| invalid(field, "must be a JSON Schema: an object"))
}

fn read_choices(field: &str, choices: Vec<String>) -> Result<Shape> {
    if choices.is_empty() || choices.iter().any(String::is_empty) {
        return Err(invalid(field, "must have at least one text, and none that is empty"));
    }
    Ok(Shape::Choice(choices))
}
