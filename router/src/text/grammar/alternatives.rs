//! A schema as a list of plain ones, with no `$ref`, `allOf`, `anyOf` or `oneOf` at their top. Where that
//! cannot be exact, the list allows more than the schema, and never less.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

const MAX_ALTERNATIVES: usize = 512;
const MAX_DEPTH: usize = 64;
/// In keywords that are copied. References can make a small schema stand for a huge one.
const FUEL: usize = 100_000;
const APPLICATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];
const ANNOTATIONS: [&str; 6] = ["title", "description", "default", "examples", "$defs", "definitions"];

pub type Plain = Map<String, Value>;

#[derive(Clone, Copy, PartialEq)]
pub enum JsonType {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array,
    Object,
}

impl JsonType {
    const BY_NAME: [(&str, Self); 7] = [
        ("null", Self::Null),
        ("boolean", Self::Boolean),
        ("integer", Self::Integer),
        ("number", Self::Number),
        ("string", Self::String),
        ("array", Self::Array),
        ("object", Self::Object),
    ];

    pub fn holds(self, value: &Value) -> bool {
        match self {
            Self::Null => value.is_null(),
            Self::Boolean => value.is_boolean(),
            Self::Integer => value.as_f64().is_some_and(|number| number.fract() == 0.0),
            Self::Number => value.is_number(),
            Self::String => value.is_string(),
            Self::Array => value.is_array(),
            Self::Object => value.is_object(),
        }
    }

    /// Those that `type` names, or `None` if it names none.
    pub fn stated(schema: &Plain) -> Option<Vec<Self>> {
        let is_named = |name: &str| match schema.get("type") {
            Some(Value::Array(names)) => names.iter().any(|other| other == name),
            other => other.is_some_and(|other| other == name),
        };
        let named = Self::BY_NAME.into_iter().filter(|(name, _)| is_named(name));
        let mut types: Vec<Self> = named.map(|(_, kind)| kind).collect();
        // OpenAPI's keyword.
        if !types.is_empty() && schema.get("nullable") == Some(&Value::Bool(true)) {
            types.push(Self::Null);
        }
        Some(types).filter(|types| !types.is_empty())
    }

    /// Those that a value of this schema may have.
    pub fn allowed(schema: &Plain) -> Vec<Self> {
        let mut types = Self::stated(schema).unwrap_or_else(|| Self::BY_NAME.map(|(_, kind)| kind).into());
        if let Some(values) = constants(schema) {
            types.retain(|kind| values.iter().any(|value| kind.holds(value)));
        }
        types
    }
}

/// The only values that it allows, if it lists them.
pub fn constants(schema: &Plain) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or_else(|| Some(schema.get("enum")?.as_array()?))
}

pub struct Expander<'a> {
    root: &'a Value,
    fuel: usize,
    /// The first thing in the schema that is not enforced.
    pub unenforced: Option<String>,
}

impl<'a> Expander<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, fuel: FUEL, unenforced: None }
    }

    pub fn give_up(&mut self, keyword: &str) {
        self.unenforced.get_or_insert_with(|| keyword.into());
    }

    pub fn alternatives(&mut self, schema: &Value) -> Vec<Plain> {
        self.expand(schema, 0)
    }

    fn expand(&mut self, schema: &Value, depth: usize) -> Vec<Plain> {
        let Value::Object(keywords) = schema else {
            return if schema == false { Vec::new() } else { vec![Plain::new()] };
        };
        if depth > MAX_DEPTH || !self.spend(keywords) {
            self.give_up("so many references");
            return vec![Plain::new()];
        }
        let is_own = |key: &str| !APPLICATORS.contains(&key) && !ANNOTATIONS.contains(&key);
        let own = keywords.iter().filter(|(key, _)| is_own(key)).map(|(key, it)| (key.clone(), it.clone()));
        let mut plain = vec![own.collect()];
        for (keyword, value) in keywords.iter().filter(|(key, _)| APPLICATORS.contains(&key.as_str())) {
            let factors: Vec<Vec<Plain>> = match (keyword.as_str(), value) {
                ("$ref", Value::String(target)) if let Some(target) = self.resolve(target) => {
                    vec![self.expand(target, depth + 1)]
                }
                ("allOf", Value::Array(all)) => all.iter().map(|each| self.expand(each, depth + 1)).collect(),
                ("anyOf" | "oneOf", Value::Array(any)) => {
                    vec![any.iter().flat_map(|each| self.expand(each, depth + 1)).collect()]
                }
                _ => Vec::new(),
            };
            if factors.is_empty() || keyword == "oneOf" {
                self.give_up(keyword);
            }
            for factor in factors {
                plain = self.product(plain, &factor, keyword);
            }
        }
        plain
    }

    fn resolve(&self, reference: &str) -> Option<&'a Value> {
        self.root.pointer(&percent_decode_str(reference.strip_prefix('#')?).decode_utf8().ok()?)
    }

    fn spend(&mut self, keywords: &Plain) -> bool {
        let properties = keywords.get("properties").and_then(Value::as_object).map_or(0, Map::len);
        self.fuel = self.fuel.saturating_sub(1 + keywords.len() + properties);
        self.fuel > 0
    }

    fn product(&mut self, left: Vec<Plain>, right: &[Plain], keyword: &str) -> Vec<Plain> {
        let mut pairs = left.iter().flat_map(|left| right.iter().map(move |right| (left, right)));
        if left.len() * right.len() > MAX_ALTERNATIVES
            || !pairs.clone().all(|(left, right)| self.spend(left) && self.spend(right))
        {
            self.give_up(keyword);
            return left;
        }
        pairs.by_ref().map(|(left, right)| self.merge(left.clone(), right, keyword)).collect()
    }

    /// Of two that disagree on a keyword, the first is kept.
    fn merge(&mut self, mut merged: Plain, other: &Plain, keyword: &str) -> Plain {
        let closes_the_other = |closed: &Plain, open: &Plain| {
            closed.contains_key("additionalProperties") && open.contains_key("properties")
        };
        let mut is_exact = !closes_the_other(&merged, other) && !closes_the_other(other, &merged);
        for (key, value) in other {
            match (key.as_str(), merged.entry(key).or_insert_with(|| value.clone()), value) {
                (_, own, _) if own == value => {}
                ("required", Value::Array(own), Value::Array(more)) => own.extend(more.iter().cloned()),
                ("properties", Value::Object(own), Value::Object(more)) => {
                    for (name, schema) in more {
                        is_exact &= own.entry(name).or_insert_with(|| schema.clone()) == schema;
                    }
                }
                _ => is_exact = false,
            }
        }
        if !is_exact {
            self.give_up(keyword);
        }
        merged
    }
}

/// The types that a function's arguments may have, for formats that write strings with no quotes.
pub struct ArgumentTypes {
    listed: HashMap<String, Vec<JsonType>>,
    others: Vec<JsonType>,
}

impl ArgumentTypes {
    pub fn of(parameters: &Value) -> Self {
        let mut expander = Expander::new(parameters);
        let mut found = Self { listed: HashMap::new(), others: Vec::new() };
        for object in expander.alternatives(parameters) {
            let properties = object.get("properties").and_then(Value::as_object).into_iter().flatten();
            let others = object.get("additionalProperties").unwrap_or(&Value::Bool(true));
            for (key, schema) in properties.map(|(key, schema)| (Some(key), schema)).chain([(None, others)]) {
                let types = key.map_or(&mut found.others, |key| found.listed.entry(key.clone()).or_default());
                for kind in expander.alternatives(schema).iter().flat_map(JsonType::allowed) {
                    types.extend((!types.contains(&kind)).then_some(kind));
                }
            }
        }
        found
    }

    pub fn of_key(&self, key: &str) -> &[JsonType] {
        let types = self.listed.get(key).unwrap_or(&self.others);
        if types.is_empty() { &[JsonType::String] } else { types }
    }
}
