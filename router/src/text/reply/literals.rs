//! Rewrites a well-formed object or list, in any [`super::formats::Notation`], as JSON while it arrives.

use serde_json::Value;

use super::formats::GEMMA_QUOTE;
use super::words::WHITE_SPACE;

#[derive(Default)]
pub struct LiteralReader {
    depth: usize,
    quote: Option<Quote>,
    is_escaped: bool,
    /// A number, a constant or a key with no quotes, until the mark after it tells which.
    word: String,
    pub is_done: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Quote {
    Double,
    Single,
    Gemma,
}

/// The text as it stands inside a JSON string.
pub fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// One whole literal as JSON, with its value, or `None` if the text is no literal.
pub fn read_literal(text: &str) -> Option<(String, Value)> {
    let mut list = format!("[{text}]");
    let json = LiteralReader::default().read(&mut list);
    let json = json.strip_prefix('[')?.strip_suffix(']').filter(|_| list.is_empty())?;
    Some((json.trim().into(), serde_json::from_str(json).ok()?))
}

impl LiteralReader {
    /// Takes what it can from the start of `text`, up to the literal's end.
    pub fn read(&mut self, text: &mut String) -> String {
        let mut json = String::new();
        let mut rest = text.as_str();
        while !self.is_done
            && let Some(letter) = rest.chars().next()
        {
            let may_toggle = matches!(self.quote, None | Some(Quote::Gemma));
            if may_toggle && let Some(after) = rest.strip_prefix(GEMMA_QUOTE) {
                (self.quote, rest) = (self.quote.xor(Some(Quote::Gemma)), after);
                json.push('"');
            } else if may_toggle && GEMMA_QUOTE.starts_with(rest) {
                break;
            } else {
                self.read_letter(letter, &mut json);
                rest = &rest[letter.len_utf8()..];
            }
        }
        text.drain(..text.len() - rest.len());
        json
    }

    fn read_letter(&mut self, letter: char, json: &mut String) {
        match (self.quote, letter) {
            (Some(_), '\'') if std::mem::take(&mut self.is_escaped) => json.push(letter),
            (Some(_), _) if std::mem::take(&mut self.is_escaped) => json.extend(['\\', letter]),
            (Some(Quote::Double | Quote::Single), '\\') => self.is_escaped = true,
            (Some(Quote::Double), '"') | (Some(Quote::Single), '\'') => {
                self.quote = None;
                json.push('"');
            }
            (Some(_), _) => *json += &escaped(letter.encode_utf8(&mut [0; 4])),
            (None, '"' | '\'') => {
                self.quote = Some(if letter == '"' { Quote::Double } else { Quote::Single });
                json.push('"');
            }
            (None, '{' | '(' | '[') => {
                self.depth += 1;
                *json += &std::mem::take(&mut self.word);
                json.push(if letter == '(' { '{' } else { letter });
            }
            (None, '}' | ')' | ']' | ',') => {
                self.end_value(json);
                json.push(if letter == ')' { '}' } else { letter });
                self.depth = self.depth.saturating_sub(usize::from(letter != ','));
                self.is_done = self.depth == 0;
            }
            (None, ':' | '=') => {
                let key = std::mem::take(&mut self.word);
                json.extend((!key.is_empty()).then(|| Value::from(key.trim_end()).to_string()));
                json.push(':');
            }
            (None, _) if self.word.is_empty() && WHITE_SPACE.contains(&letter) => {
                json.extend((self.depth > 0).then_some(letter))
            }
            (None, _) => self.word.push(letter),
        }
    }

    fn end_value(&mut self, json: &mut String) {
        *json += match std::mem::take(&mut self.word).as_str() {
            word if word.trim_end() == "True" => "true",
            word if word.trim_end() == "False" => "false",
            word if word.trim_end() == "None" => "null",
            word => word,
        };
    }
}
