//! How a request asks for structured output, in either API.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::error::{Result, invalid};
use crate::text::Constraint;

#[derive(Deserialize, ToSchema)]
pub struct ResponseFormat {
    r#type: FormatType,
    /// A JSON Schema, or a string that holds one. Without it, any JSON object is allowed.
    #[serde(alias = "value")]
    schema: Option<Value>,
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

impl ResponseFormat {
    pub fn into_constraint(self) -> Result<Option<Constraint>> {
        let schema = self.json_schema.and_then(|named| named.schema).or(self.schema);
        let constraint = match (self.r#type, schema) {
            (FormatType::Text, _) => return Ok(None),
            (FormatType::Regex, schema) => {
                let pattern = self.regex.or_else(|| schema?.as_str().map(str::to_owned));
                Constraint::Regex(pattern.ok_or_else(|| invalid("response_format.regex", "is required"))?)
            }
            (FormatType::JsonSchema, None) => {
                return Err(invalid(
                    "response_format.json_schema.schema",
                    "is required for the type json_schema",
                ));
            }
            (_, schema) => Constraint::JsonSchema(read_schema(schema.unwrap_or(json!({"type": "object"})))?),
        };
        Ok(Some(constraint))
    }
}

fn read_schema(schema: Value) -> Result<Map<String, Value>> {
    let schema = match schema {
        Value::Object(schema) => Some(schema),
        Value::String(text) => serde_json::from_str(&text).ok(),
        Value::Bool(true) => Some(Map::new()),
        _ => None,
    };
    schema.ok_or_else(|| invalid("response_format.schema", "must be a JSON Schema: an object"))
}
