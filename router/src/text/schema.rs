//! A caller's JSON Schema, in the form that llguidance takes.

use anyhow::ensure;
use serde_json::{Map, Value, json};

pub const MAX_SOURCE_BYTES: usize = 256 << 10;
/// llguidance follows `$ref` by recursion, so a long enough chain would overflow any stack.
const MAX_SCHEMA_OBJECTS: usize = 5000;
/// llguidance refuses any other, though JSON Schema makes a format a mere annotation.
const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// Checks a schema's size, and keeps its output on one line: where any amount of white space is
/// allowed, a model can write nothing else until its limit.
pub fn prepare_schema(mut schema: Map<String, Value>) -> anyhow::Result<Value> {
    ensure!(
        schema.values().map(count_objects).sum::<usize>() <= MAX_SCHEMA_OBJECTS
            && schema_bytes(&schema) <= MAX_SOURCE_BYTES,
        "a schema may have at most {MAX_SCHEMA_OBJECTS} objects and {MAX_SOURCE_BYTES} bytes"
    );
    if let Value::Object(options) = schema.entry("x-guidance").or_insert(json!({})) {
        options.entry("whitespace_flexible").or_insert(json!(false));
        options.entry("item_separator").or_insert(json!(", ?"));
        options.entry("key_separator").or_insert(json!(": ?"));
    }
    let mut schema = Value::Object(schema);
    drop_idle_keywords(&mut schema);
    Ok(schema)
}

pub fn schema_bytes(schema: &Map<String, Value>) -> usize {
    serde_json::to_vec(schema).map_or(0, |text| text.len())
}

fn count_objects(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(count_objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(count_objects).sum(),
        _ => 0,
    }
}

/// Those that rule out no output, and that llguidance would refuse all the same.
fn drop_idle_keywords(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(drop_idle_keywords),
        Value::Object(keywords) => keywords.retain(|keyword, value| {
            match (keyword.as_str(), value) {
                ("format", Value::String(format)) => return ENFORCED_FORMATS.contains(&format.as_str()),
                ("uniqueItems", Value::Bool(false)) => return false,
                ("propertyNames", names) => return *names != json!({"type": "string"}),
                ("const" | "enum", _) => {}
                ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(by_name)) => {
                    by_name.values_mut().for_each(drop_idle_keywords);
                }
                (_, inner) => drop_idle_keywords(inner),
            }
            true
        }),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_keywords_go_and_data_that_looks_like_them_stays() {
        let mut schema = json!({"properties": {
            "enum": {"anyOf": [{"format": "path"}, {"format": "date"}]},
            "uniqueItems": false,
            "format": {"const": {"format": "path"}, "uniqueItems": false, "propertyNames": {"type": "string"}},
        }});
        drop_idle_keywords(&mut schema);
        let kept = json!({"properties": {
            "enum": {"anyOf": [{}, {"format": "date"}]},
            "uniqueItems": false,
            "format": {"const": {"format": "path"}},
        }});
        assert_eq!(schema, kept);
    }
}
