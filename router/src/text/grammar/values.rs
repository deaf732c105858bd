//! Rules for the values that fit a schema. llguidance's own have the schema's order of keys, JSON's
//! notation and floating-point constants, so here it compiles only the strings and the ranges of numbers.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::alternatives::{Expander, JsonType, Plain, constants};
use super::lark::{Lark, any_of, literal};
use super::numbers::with_exponents;
use super::schema::{is_rounded, library_rule};
use crate::text::reply::{Arguments, GEMMA_QUOTE, Notation};

/// They rule out values, and no rule here follows them.
const UNENFORCED_KEYWORDS: [&str; 14] = [
    "not",
    "if",
    "uniqueItems",
    "contains",
    "additionalItems",
    "unevaluatedItems",
    "unevaluatedProperties",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
];
const STRING_KEYWORDS: [&str; 4] = ["minLength", "maxLength", "pattern", "format"];
const NUMBER_KEYWORDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];

pub struct ValueRules<'a, 'b> {
    pub(super) lark: &'a mut Lark<'b>,
    pub(super) expander: Expander<'a>,
    pub(super) notation: Notation,
    /// On one line, and with keys in the schema's order, as `response_format` promises.
    pub(super) is_orderly: bool,
    /// By the schema's text, which is what ends a recursive one.
    rules: HashMap<String, String>,
}

impl<'a, 'b> ValueRules<'a, 'b> {
    fn new(lark: &'a mut Lark<'b>, root: &'a Value, notation: Notation, is_orderly: bool) -> Self {
        Self { lark, expander: Expander::new(root), notation, is_orderly, rules: HashMap::new() }
    }

    /// The rule, and the first thing in the schema that it does not enforce.
    pub fn answer(lark: &'a mut Lark<'b>, schema: &'a Value) -> (String, Option<String>) {
        let mut rules = Self::new(lark, schema, Notation::Json, true);
        (rules.value(schema), rules.expander.unenforced)
    }

    /// As [`Self::answer`], for a call's arguments in any order.
    pub fn arguments(
        lark: &'a mut Lark<'b>,
        schema: &'a Value,
        format: &Arguments,
    ) -> (String, Option<String>) {
        let notation = if let Arguments::Object(notation) = format { *notation } else { Notation::Python };
        let mut rules = Self::new(lark, schema, notation, false);
        let mut objects = rules.expander.alternatives(schema);
        if objects.is_empty() {
            objects.push(rules.unsatisfiable());
        }
        let bodies = any_of(objects.iter().map(|object| {
            rules.check_keywords(object);
            if constants(object).is_some() {
                rules.expander.give_up("const or enum");
            }
            rules.argument_list(object, format)
        }));
        (rules.lark.rule(&bodies), rules.expander.unenforced)
    }

    pub(super) fn value(&mut self, schema: &Value) -> String {
        let text = schema.to_string();
        if let Some(name) = self.rules.get(&text) {
            return name.clone();
        }
        let name = self.lark.new_name();
        self.rules.insert(text, name.clone());
        let alternatives = self.satisfiable(schema);
        let bodies = alternatives.iter().flat_map(|plain| self.bodies(plain, &JsonType::allowed(plain)));
        let bodies = any_of(bodies);
        self.lark.define(&name, &bodies);
        name
    }

    /// Never empty.
    pub(super) fn satisfiable(&mut self, schema: &Value) -> Vec<Plain> {
        let mut alternatives = self.expander.alternatives(schema);
        alternatives.retain(|plain| !JsonType::allowed(plain).is_empty());
        if alternatives.is_empty() { vec![self.unsatisfiable()] } else { alternatives }
    }

    fn unsatisfiable(&mut self) -> Plain {
        self.expander.give_up("a part that nothing fits");
        Plain::new()
    }

    pub(super) fn check_keywords(&mut self, schema: &Plain) {
        let beside_constants =
            STRING_KEYWORDS.iter().chain(&NUMBER_KEYWORDS).filter(|_| constants(schema).is_some());
        if let Some(keyword) =
            UNENFORCED_KEYWORDS.iter().chain(beside_constants).find(|it| schema.contains_key(**it))
        {
            self.expander.give_up(keyword);
        }
        if let Some(stated) = schema.get("type").filter(|_| JsonType::stated(schema).is_none()) {
            self.expander.give_up(&format!("the type {stated}"));
        }
    }

    /// A rule's body for each of these types.
    pub(super) fn bodies(&mut self, schema: &Plain, types: &[JsonType]) -> Vec<String> {
        self.check_keywords(schema);
        if let Some(values) = constants(schema) {
            let fitting = values.iter().filter(|value| types.iter().any(|kind| kind.holds(value)));
            let (texts, others): (Vec<&Value>, Vec<&Value>) = fitting.partition(|value| value.is_string());
            let texts: Vec<&str> = texts.into_iter().filter_map(Value::as_str).collect();
            let texts = (!texts.is_empty()).then(|| self.quoted(&texts));
            return others.into_iter().map(|value| self.constant(value)).chain(texts).collect();
        }
        let bodies = types.iter().map(|kind| match kind {
            JsonType::Null => self.constant(&Value::Null),
            JsonType::Boolean => any_of([true, false].map(|value| self.constant(&value.into()))),
            JsonType::Integer => self.scalar("integer", schema, &NUMBER_KEYWORDS),
            JsonType::Number => {
                let scientific = with_exponents(schema).map(|pattern| self.lark.lexeme(&pattern));
                any_of([self.scalar("number", schema, &NUMBER_KEYWORDS)].into_iter().chain(scientific))
            }
            JsonType::String => self.string(schema),
            JsonType::Array => self.array(schema),
            JsonType::Object => self.object(schema),
        });
        bodies.collect()
    }

    fn constant(&mut self, value: &Value) -> String {
        let exactly = |value: &Value| json!({"const": value});
        let python = match value {
            Value::Null => "None",
            Value::Bool(true) => "True",
            Value::Bool(false) => "False",
            Value::Number(number) if number.is_f64() && is_rounded(number) => {
                self.expander.give_up("a constant of over 64 bits. Write it as a string");
                return self.scalar("number", &Plain::new(), &[]);
            }
            Value::Number(number)
                if !is_rounded(number)
                    && let Ok(rule) = library_rule(self.lark, exactly(value)) =>
            {
                return rule;
            }
            Value::Number(number) => return literal(&number.to_string()),
            Value::String(text) => return self.quoted(&[text]),
            Value::Array(items) => {
                let items: Vec<Value> = items.iter().map(exactly).collect();
                return self.value(
                    &json!({"type": "array", "minItems": items.len(), "prefixItems": items, "items": false}),
                );
            }
            Value::Object(fields) => {
                let properties: Plain = fields.iter().map(|(key, it)| (key.clone(), exactly(it))).collect();
                let required: Vec<&String> = fields.keys().collect();
                return self.value(&json!({
                    "type": "object", "properties": properties, "required": required, "additionalProperties": false,
                }));
            }
        };
        let python = (self.notation != Notation::Json).then(|| literal(python));
        any_of([literal(&value.to_string())].into_iter().chain(python))
    }

    /// With as many of `keywords` as llguidance can enforce.
    fn scalar(&mut self, kind: &str, schema: &Plain, keywords: &[&str]) -> String {
        let mut kept: Vec<&str> = keywords.iter().copied().filter(|key| schema.contains_key(*key)).collect();
        loop {
            let limits = kept.iter().map(|&key| (key, schema[key].clone()));
            let mut scalar = Value::from_iter(limits.chain([("type", kind.into())]));
            scalar["x-guidance"] = json!({"json_allow_general_unicode_escapes": true});
            match library_rule(self.lark, scalar) {
                Ok(rule) => return rule,
                Err(_) => self.expander.give_up(kept.pop().expect("a type on its own compiles")),
            }
        }
    }

    /// Any one of these strings.
    pub(super) fn quoted(&mut self, texts: &[&str]) -> String {
        if self.notation == Notation::Gemma {
            let (quote, texts) = (self.gemma_quote(), self.unquoted(texts));
            return format!("{quote} {texts} {quote}");
        }
        let spellings = texts.iter().flat_map(|text| {
            let single = (self.notation == Notation::Python && !text.contains(['\'', '\\']))
                .then(|| format!("'{text}'"));
            [literal(text)].into_iter().chain(single)
        });
        let spellings = any_of(spellings.map(|spelling| literal(&spelling)));
        self.lark.lexeme(&spellings)
    }

    pub(super) fn unquoted(&mut self, texts: &[&str]) -> String {
        let filled: Vec<String> =
            texts.iter().filter(|text| !text.is_empty()).map(|text| literal(text)).collect();
        match filled.len() {
            0 => String::new(),
            count => self.lark.lexeme(&any_of(filled)) + if count < texts.len() { "?" } else { "" },
        }
    }

    fn gemma_quote(&mut self) -> String {
        self.lark.ending_with("", &[GEMMA_QUOTE], false)
    }

    fn string(&mut self, schema: &Plain) -> String {
        if self.notation == Notation::Gemma {
            return format!("{} {}", self.gemma_quote(), self.unquoted_string(schema, "", GEMMA_QUOTE));
        }
        let json = self.scalar("string", schema, &STRING_KEYWORDS);
        if self.notation == Notation::Json || schema.contains_key("pattern") || schema.contains_key("format")
        {
            return json;
        }
        let count = length_bounds(schema).unwrap_or("*".into());
        any_of([json, format!(r#"/'([^'\\]|\\['"\\nrt]|\\u[0-9a-fA-F]{{4}}){count}'/"#)])
    }

    /// A string with no escapes, and the marker that ends it.
    pub(super) fn unquoted_string(&mut self, schema: &Plain, padding: &str, close: &str) -> String {
        if let Some(keyword) = ["pattern", "format"].into_iter().find(|key| schema.contains_key(*key)) {
            self.expander.give_up(keyword);
        }
        let Some(count) = length_bounds(schema) else {
            return self.lark.ending_with("TEXT?", &[close], true);
        };
        let padding = if padding.is_empty() { String::new() } else { literal(padding) };
        let content = self.lark.lexeme(&format!("/(?s:.{count})/ & ~(TEXT? {} TEXT?)", literal(close)));
        let padded = self.lark.lexeme(&format!("{padding} {content} {padding}"));
        self.lark.ending_with(&padded, &[close], true)
    }

    fn array(&mut self, schema: &Plain) -> String {
        let (listed, others) = match (schema.get("prefixItems"), schema.get("items")) {
            (_, Some(Value::Array(listed))) => (&listed[..], None),
            (listed, others) => (listed.and_then(Value::as_array).map_or(&[][..], Vec::as_slice), others),
        };
        let count = |key| schema.get(key).and_then(Value::as_u64).map(|count| count as usize);
        let closed = (others == Some(&Value::Bool(false))).then_some(listed.len());
        let most = count("maxItems").into_iter().chain(closed).min();
        let fewest = count("minItems").unwrap_or(0);
        if most.is_some_and(|most| most < fewest) {
            self.expander.give_up("minItems");
        }
        let fewest = fewest.min(most.unwrap_or(fewest));

        let mut items: Vec<String> =
            listed.iter().take(most.unwrap_or(usize::MAX)).map(|it| self.value(it)).collect();
        let comma = self.separator(",");
        let mut rest = String::new();
        if most.is_none_or(|most| most > items.len()) {
            let other = self.value(others.unwrap_or(&Value::Bool(true)));
            items.push(other.clone());
            rest = match (fewest.saturating_sub(items.len()), most.map(|most| most - items.len())) {
                (_, Some(0)) => String::new(),
                (fewest, Some(most)) => format!("({comma} {other}){{{fewest},{most}}}"),
                (fewest, None) => format!("({comma} {other}){{{fewest},}}"),
            };
        }
        for (index, item) in items.iter().enumerate().rev() {
            let from_here =
                self.lark.rule(&format!("{} {item} {rest}", if index == 0 { "" } else { &comma }));
            rest = from_here + if index < fewest { "" } else { "?" };
        }
        self.bracketed("[", &rest, "]")
    }

    pub(super) fn separator(&mut self, mark: &str) -> String {
        if self.is_orderly { format!("/{mark} ?/") } else { self.lark.separator(mark) }
    }

    pub(super) fn bracketed(&mut self, open: &str, content: &str, close: &str) -> String {
        let space = if self.is_orderly { "" } else { "SPACE?" };
        let open = self.lark.lexeme(&format!("{} {space}", literal(open)));
        format!("{open} {content} {}", self.lark.lexeme(&format!("{space} {}", literal(close))))
    }
}

/// A pattern's `{m,n}`, if the schema has either bound.
fn length_bounds(schema: &Plain) -> Option<String> {
    let [fewest, most] =
        ["minLength", "maxLength"].map(|key| schema.get(key)?.as_u64().map(|it| it.min(i32::MAX as u64)));
    fewest.or(most)?;
    let fewest = fewest.unwrap_or(0);
    Some(format!("{{{fewest},{}}}", most.map_or(String::new(), |most| most.max(fewest).to_string())))
}
