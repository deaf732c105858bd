//! Reads a call's arguments while they arrive, as the text of a JSON object.

use super::formats::Arguments;
use super::literals::{LiteralReader, escaped, read_literal};
use super::words::{Matched, Miss, take_until};
use crate::text::grammar::{ArgumentTypes, JsonType};

#[derive(Default)]
pub struct ArgumentReader {
    object: LiteralReader,
    tagged_count: usize,
    value: Option<TaggedValue>,
}

struct TaggedValue {
    types: Vec<JsonType>,
    is_past_padding: bool,
    /// Unless it can only be a string, which is passed on at once.
    held: Option<String>,
}

impl ArgumentReader {
    /// Takes what it can from the start of `text`. Returns more JSON, and whether that is its end.
    pub fn read(
        &mut self,
        text: &mut String,
        format: &Arguments,
        types: Option<&ArgumentTypes>,
    ) -> (String, bool) {
        let (Arguments::Tagged { key, padding, close }, Some(types)) = (format, types) else {
            return (self.object.read(text), self.object.is_done);
        };
        let mut json = String::new();
        loop {
            if let Some(value) = &mut self.value {
                if !value.read(text, padding, close, &mut json) {
                    return (json, false);
                }
                self.value = None;
            }
            let key = match Matched::default().then(key, text, &[]) {
                Ok(matched) => {
                    text.drain(..matched.end);
                    matched.key
                }
                Err(Miss::NotYet) => return (json, false),
                Err(Miss::Never) => return (json + if self.tagged_count == 0 { "{}" } else { "}" }, true),
            };
            json += &format!(r#"{}"{}": "#, if self.tagged_count == 0 { "{" } else { ", " }, escaped(&key));
            self.tagged_count += 1;
            let types = types.of_key(&key).to_vec();
            let held = (types != [JsonType::String]).then(String::new);
            json.extend(held.is_none().then_some('"'));
            self.value = Some(TaggedValue { types, is_past_padding: false, held });
        }
    }
}

impl TaggedValue {
    /// Returns whether it has ended.
    fn read(&mut self, text: &mut String, padding: &str, close: &str, json: &mut String) -> bool {
        if !self.is_past_padding && !text.is_empty() {
            self.is_past_padding = true;
            text.drain(..if text.starts_with(padding) { padding.len() } else { 0 });
        }
        loop {
            let (content, end) = take_until(text, &[close, &format!("{padding}{close}")]);
            let end: Option<String> = end.map(|length| text.drain(..length).collect());
            let Some(held) = &mut self.held else {
                *json += &escaped(&content);
                json.extend(end.is_some().then_some('"'));
                return end.is_some();
            };
            *held += &content;
            let Some(end) = end else { return false };
            let fits =
                |value: &serde_json::Value| !value.is_string() && self.types.iter().any(|it| it.holds(value));
            match read_literal(held).filter(|(_, value)| fits(value)) {
                Some((literal, _)) => *json += &literal,
                None if self.types.contains(&JsonType::String) => *json += &format!(r#""{}""#, escaped(held)),
                // That tag was inside one of the literal's strings.
                None => {
                    *held += &end;
                    continue;
                }
            }
            return true;
        }
    }
}
