//! A caller's JSON Schema, in the form that llguidance takes.

use std::cmp::Ordering;

use anyhow::{Result, bail, ensure};
use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Number, Value, json};

use super::lark::Lark;
use super::numbers::has_bounded_number;
use super::values::ValueRules;

pub const MAX_SOURCE_BYTES: usize = 256 << 10;
/// llguidance follows `$ref` by recursion, so a long enough chain would overflow any stack.
const MAX_SCHEMA_OBJECTS: usize = 5000;
const EXACT_INTEGERS: f64 = (1_u64 << 53) as f64;
/// llguidance refuses any other, though JSON Schema makes a format a mere annotation.
const ENFORCED_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// Checks a schema's size, and simplifies it.
pub fn check_schema(mut schema: Value) -> Result<Value> {
    ensure!(
        count_objects(&schema) <= MAX_SCHEMA_OBJECTS + 1 && schema.to_string().len() <= MAX_SOURCE_BYTES,
        "a schema may have at most {MAX_SCHEMA_OBJECTS} objects and {MAX_SOURCE_BYTES} bytes"
    );
    simplify(&mut schema);
    Ok(schema)
}

/// JSON that fits all of the schema, on one line and with keys in the schema's order.
pub fn answer_rule(lark: &mut Lark, schema: &Value) -> Result<String> {
    let schema = check_schema(schema.clone())?;
    if !has_rounded_constant(&schema, false) {
        let needs_exponents = has_bounded_number(&schema) && schema["x-guidance"].is_null();
        let rule = library_rule(lark, schema.clone())?;
        let own = needs_exponents.then(|| ValueRules::answer(lark, &schema));
        return Ok(own.filter(|(_, unenforced)| unenforced.is_none()).map_or(rule, |(own, _)| own));
    }
    match ValueRules::answer(lark, &schema) {
        (rule, None) => Ok(rule),
        (_, Some(keyword)) => bail!("{keyword}, in a schema with a constant beyond 2^53"),
    }
}

/// llguidance's own rule, on one line: where any amount of white space is allowed, a model can write
/// nothing else until its limit.
pub fn library_rule(lark: &mut Lark, mut schema: Value) -> Result<String> {
    ensure!(
        !has_rounded_constant(&schema, false),
        "a constant beyond 2^53, beside the schema's other keywords"
    );
    if schema["x-guidance"].is_null() {
        schema["x-guidance"] = json!({});
    }
    if let Value::Object(options) = &mut schema["x-guidance"] {
        options.entry("whitespace_flexible").or_insert(json!(false));
        options.entry("item_separator").or_insert(json!(", ?"));
        options.entry("key_separator").or_insert(json!(": ?"));
    }
    // On its own, so that an error quotes no grammar that the caller never wrote.
    let builder = GrammarBuilder::new(None, ParserLimits::default());
    let compile =
        || JsonCompileOptions::default().json_to_llg_with_overrides(builder, schema.clone()).map(drop);
    llguidance::panic_utils::catch_unwind(std::panic::AssertUnwindSafe(compile))?;
    Ok(lark.rule(&format!("%json {schema}")))
}

/// Whether llguidance, which holds numbers as 64-bit floats, may take this for a neighbour.
pub fn is_rounded(number: &Number) -> bool {
    number.as_f64().is_some_and(|number| number.abs() >= EXACT_INTEGERS)
}

fn has_rounded_constant(value: &Value, is_constant: bool) -> bool {
    match value {
        Value::Number(number) => is_constant && is_rounded(number),
        Value::Array(items) => items.iter().any(|item| has_rounded_constant(item, is_constant)),
        Value::Object(fields) => fields
            .iter()
            .any(|(key, item)| has_rounded_constant(item, is_constant || key == "const" || key == "enum")),
        _ => false,
    }
}

/// The nearest float on the allowed side of a bound, so that rounding lets no value through.
fn tighten(bound: &mut Number, is_lower: bool) {
    let (Some(exact), Some(near)) = (bound.as_i128(), bound.as_f64()) else { return };
    let inside = match (near as i128).cmp(&exact) {
        Ordering::Less if is_lower => near.next_up(),
        Ordering::Greater if !is_lower => near.next_down(),
        _ => return,
    };
    *bound = Number::from_f64(inside).expect("a 64-bit integer's neighbours are finite");
}

fn count_objects(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(count_objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(count_objects).sum(),
        _ => 0,
    }
}

/// Drops the keywords that rule out no output but that llguidance refuses, and tightens large bounds.
fn simplify(schema: &mut Value) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(simplify),
        Value::Object(keywords) => keywords.retain(|keyword, value| {
            match (keyword.as_str(), value) {
                ("format", Value::String(format)) => return ENFORCED_FORMATS.contains(&format.as_str()),
                ("uniqueItems", Value::Bool(false)) => return false,
                ("propertyNames", names) => return *names != json!({"type": "string"}),
                ("const" | "enum", _) => {}
                ("minimum" | "exclusiveMinimum", Value::Number(bound)) => tighten(bound, true),
                ("maximum" | "exclusiveMaximum", Value::Number(bound)) => tighten(bound, false),
                ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(by_name)) => {
                    by_name.values_mut().for_each(simplify);
                }
                (_, inner) => simplify(inner),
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
        simplify(&mut schema);
        let kept = json!({"properties": {
            "enum": {"anyOf": [{}, {"format": "date"}]},
            "uniqueItems": false,
            "format": {"const": {"format": "path"}},
        }});
        assert_eq!(schema, kept);
    }
}
