//! Rules for an object's members, and for a call's arguments in each format.

use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use super::alternatives::{JsonType, Plain, constants};
use super::lark::{Gaps, any_of, literal};
use super::values::ValueRules;
use crate::text::reply::{Arguments, Notation, Word};

/// A rule's parameter has this many bits, each of which says that one member has been written.
const MAX_TRACKED: usize = 64;
const BARE_KEY: &str = r"/[\w$][\w$.-]{0,127}/";
const JSON_KEY: &str = r#"/"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/"#;
const PYTHON_KEY: &str = r"/'[^'\\]*'/";

/// How a member is written.
#[derive(Clone, Copy)]
enum Form<'a> {
    QuotedKey,
    BareKey { assign: &'a str },
    Tagged { key: &'a [Word], padding: &'a str, close: &'a str },
}

struct Member {
    rule: String,
    is_required: bool,
}

impl ValueRules<'_, '_> {
    pub(super) fn object(&mut self, schema: &Plain) -> String {
        let form =
            if self.notation == Notation::Gemma { Form::BareKey { assign: ":" } } else { Form::QuotedKey };
        let members = self.members(schema, form);
        self.bracketed("{", &members, "}")
    }

    pub(super) fn argument_list(&mut self, schema: &Plain, format: &Arguments) -> String {
        match format {
            Arguments::Tagged { key, padding, close } => {
                self.members(schema, Form::Tagged { key, padding, close })
            }
            Arguments::Object(Notation::Python) => {
                let members = self.members(schema, Form::BareKey { assign: "=" });
                self.bracketed("(", &members, ")")
            }
            Arguments::Object(_) => format!("SPACE? {}", self.object(schema)),
        }
    }

    fn members(&mut self, schema: &Plain, form: Form) -> String {
        let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
        let required: IndexSet<&str> = required.filter_map(Value::as_str).collect();
        // Which keys the patterns cover is not followed, so others may hold anything.
        let others = schema.get("additionalProperties").filter(|_| !schema.contains_key("patternProperties"));
        let others = others.unwrap_or(&Value::Bool(true));
        let listed = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        let mut schemas: IndexMap<&str, &Value> = listed.map(|(key, it)| (key.as_str(), it)).collect();
        for &key in &required {
            schemas.entry(key).or_insert(others);
        }

        let mut members = Vec::new();
        for (&key, &value) in
            schemas.iter().filter(|(key, value)| **value != false || required.contains(*key))
        {
            let key_rule = self.key(key, form);
            members.push(Member {
                rule: self.member(&key_rule, value, form),
                is_required: required.contains(key),
            });
        }
        let other = (others != false).then(|| {
            let key_rule = self.other_key(schemas.keys().copied(), form);
            self.member(&key_rule, others, form)
        });
        let comma = if let Form::Tagged { .. } = form { String::new() } else { self.separator(",") };
        let rule = match self.is_orderly {
            true => self.in_order(members, other, &comma),
            false => self.in_any_order(members, other, &comma),
        };
        self.lark.rule(&rule)
    }

    fn key(&mut self, key: &str, form: Form) -> String {
        let is_plain = !key.is_empty() && key.chars().all(|it| it.is_alphanumeric() || "_$.-".contains(it));
        match form {
            Form::Tagged { .. } => literal(key),
            Form::BareKey { .. } if is_plain => literal(key),
            Form::BareKey { .. } | Form::QuotedKey => self.quoted(&[key]),
        }
    }

    fn other_key<'a>(&mut self, listed: impl Iterator<Item = &'a str>, form: Form) -> String {
        let any = match (form, self.notation) {
            (Form::QuotedKey, Notation::Python) => any_of([JSON_KEY, PYTHON_KEY]),
            (Form::QuotedKey, _) => JSON_KEY.into(),
            _ => BARE_KEY.into(),
        };
        let spellings = listed.flat_map(|key| [key.into(), literal(key), format!("'{key}'")]);
        let spellings: Vec<String> = spellings.map(|spelling| literal(&spelling)).collect();
        self.lark.lexeme(&if spellings.is_empty() { any } else { format!("{any} & ~{}", any_of(spellings)) })
    }

    fn member(&mut self, key_rule: &str, schema: &Value, form: Form) -> String {
        let body = match form {
            Form::QuotedKey => format!("{key_rule} {} {}", self.separator(":"), self.value(schema)),
            Form::BareKey { assign } => {
                format!("{key_rule} {} {}", self.separator(assign), self.value(schema))
            }
            Form::Tagged { key, padding, close } => {
                let key = self.lark.words(key, Gaps { key: key_rule, ..Gaps::default() });
                format!("{key} {}", self.tagged_value(schema, padding, close))
            }
        };
        self.lark.rule(&body)
    }

    /// With the tag that closes it.
    fn tagged_value(&mut self, schema: &Value, padding: &str, close: &str) -> String {
        let optional_padding = self.unquoted(&[padding, ""]);
        let closing = self.lark.ending_with("", &[close], false);
        let mut bodies = Vec::new();
        for plain in self.satisfiable(schema) {
            let (strings, others): (Vec<_>, Vec<_>) =
                JsonType::allowed(&plain).into_iter().partition(|kind| *kind == JsonType::String);
            let mut literals = self.bodies(&plain, &others);
            match constants(&plain) {
                _ if strings.is_empty() => {}
                Some(values) => {
                    literals.push(self.unquoted(&Vec::from_iter(values.iter().filter_map(Value::as_str))))
                }
                None => bodies.push(self.unquoted_string(&plain, padding, close)),
            }
            bodies.extend(
                literals.iter().map(|it| format!("{optional_padding} {it} {optional_padding} {closing}")),
            );
        }
        any_of(bodies)
    }

    /// Each rule is what may have been written up to one member, if anything has.
    fn in_order(&mut self, members: Vec<Member>, other: Option<String>, comma: &str) -> String {
        let others =
            other.map(|other| Member { rule: format!("{other} ({comma} {other})*"), is_required: false });
        let (mut written, mut may_be_empty) = (None::<String>, true);
        for Member { rule, is_required } in members.into_iter().chain(others) {
            let after = written.as_ref().map(|written| format!("{written} {comma} {rule}"));
            let ways = [after, may_be_empty.then_some(rule), written.filter(|_| !is_required)];
            written = Some(self.lark.rule(&any_of(ways.into_iter().flatten())));
            may_be_empty &= !is_required;
        }
        written.map_or(literal(""), |written| written + if may_be_empty { "?" } else { "" })
    }

    /// Optional members beyond those that are tracked may be repeated, which JSON allows.
    fn in_any_order(&mut self, mut members: Vec<Member>, other: Option<String>, comma: &str) -> String {
        members.sort_by_key(|member| !member.is_required);
        let untracked = members.split_off(members.len().min(MAX_TRACKED));
        if untracked.iter().any(|member| member.is_required) {
            self.expander.give_up(&format!("over {MAX_TRACKED} required properties"));
        }
        let untracked: Vec<String> = untracked.into_iter().map(|member| member.rule).chain(other).collect();
        let untracked = (!untracked.is_empty()).then(|| self.lark.rule(&any_of(untracked)));
        let more = untracked.as_ref().map_or(String::new(), |it| self.lark.rule(&format!("({comma} {it})*")));
        if members.is_empty() {
            return untracked.map_or(literal(""), |first| format!("({first} {more})?"));
        }

        let (next, rest) = (self.lark.new_name(), self.lark.new_name());
        let choices = members.iter().enumerate().map(|(bit, Member { rule, .. })| {
            format!("{rule} {more} {rest}::set_bit({bit}) %if bit_clear({bit})")
        });
        self.lark.define(&format!("{next}::_"), &choices.collect::<Vec<_>>().join(" | "));
        let required = members.iter().filter(|member| member.is_required).count();
        let complete = if required == 0 { String::new() } else { format!("%if is_ones([0:{required}])") };
        let goes_on = format!("{comma} {next}::_ %if not(is_ones([0:{}]))", members.len());
        self.lark.define(&format!("{rest}::_"), &format!(r#""" {complete} | {goes_on}"#));

        let untracked_first = untracked.map(|first| format!("{first} {more} {rest}::0"));
        any_of([format!("{next}::0")].into_iter().chain(untracked_first))
            + if required == 0 { "?" } else { "" }
    }
}
