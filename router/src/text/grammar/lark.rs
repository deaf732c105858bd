//! Writes a grammar in llguidance's Lark. Its lexer is greedy and never goes back, so white space is part
//! of the lexeme that it stands beside.

use std::collections::HashMap;

use serde_json::Value;

use crate::text::Vocabulary;
use crate::text::reply::Word;

/// Enough for any layout of JSON. Where any amount is allowed, a model can write nothing else until its limit.
const SPACE: &str = r"SPACE: / {1,2}|(\r?\n){1,3}[ \t]{0,32}/";
const TEXT: &str = "TEXT: /(?s:.+)/";
pub const ID: &str = "/[0-9A-Za-z_-]{1,64}/";

pub struct Lark<'a> {
    definitions: Vec<String>,
    /// By body, so that none is defined twice.
    names: HashMap<String, String>,
    name_count: usize,
    vocabulary: &'a Vocabulary,
    /// The special tokens that do not end the output.
    special_tokens: &'a [u32],
}

/// What stands in the gaps of a format's words.
#[derive(Clone, Copy, Default)]
pub struct Gaps<'a> {
    pub name: &'a str,
    /// A rule, as is `arguments`.
    pub key: &'a str,
    pub arguments: &'a str,
}

pub fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub fn any_of(choices: impl IntoIterator<Item: AsRef<str>>) -> String {
    let choices: Vec<_> = choices.into_iter().collect();
    format!("({})", choices.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(" | "))
}

impl<'a> Lark<'a> {
    pub fn new(vocabulary: &'a Vocabulary, special_tokens: &'a [u32]) -> Self {
        let definitions = vec![SPACE.into(), TEXT.into()];
        Self { definitions, names: HashMap::new(), name_count: 0, vocabulary, special_tokens }
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.definitions.join("\n"))
    }

    /// For a rule that refers to itself.
    pub fn new_name(&mut self) -> String {
        self.name_count += 1;
        format!("r{}", self.name_count)
    }

    pub fn define(&mut self, head: &str, body: &str) {
        self.definitions.push(format!("{head}: {body}"));
    }

    fn named(&mut self, prefix: &str, attributes: &str, body: &str) -> String {
        let key = format!("{prefix}{attributes}{body}");
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let name = self.new_name().replace('r', prefix);
        self.define(&format!("{name}{attributes}"), body);
        self.names.insert(key, name.clone());
        name
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.named("r", "", body)
    }

    pub fn lexeme(&mut self, body: &str) -> String {
        self.named("T", "", body)
    }

    /// It ends as soon as it matches, and ends any longer lexeme with it.
    pub fn lazy_lexeme(&mut self, body: &str) -> String {
        self.named("r", "[lazy]", body)
    }

    fn special_token(&self, text: &str) -> Option<String> {
        let id = self.vocabulary.find_special(text).filter(|id| self.special_tokens.contains(id))?;
        Some(format!("<[{id}]>"))
    }

    /// The lexeme `before` and then a marker, as its special token or spelled out.
    pub fn ending_with(&mut self, before: &str, markers: &[&str], is_lazy: bool) -> String {
        let spelled = format!("{before} {}", any_of(markers.iter().map(|marker| literal(marker))));
        let spelled = if is_lazy { self.lazy_lexeme(&spelled) } else { self.lexeme(&spelled) };
        let tokens = markers.iter().filter_map(|marker| self.special_token(marker));
        any_of(tokens.map(|token| format!("{before} {token}")).chain([spelled]))
    }

    /// Any text that ends with a special token, but for these markers. Such tokens are no part of the reply.
    pub fn text_with_special_tokens(&mut self, markers: &[&str]) -> String {
        let markers: Vec<u32> =
            markers.iter().filter_map(|text| self.vocabulary.find_special(text)).collect();
        let ids: Vec<u32> = self.special_tokens.iter().copied().filter(|id| !markers.contains(id)).collect();
        let runs = ids.chunk_by(|id, next| id + 1 == *next);
        let ranges: Vec<String> = runs.map(|run| format!("{}-{}", run[0], run[run.len() - 1])).collect();
        if ranges.is_empty() {
            String::new()
        } else {
            self.rule(&format!("(TEXT? <[{}]>)*", ranges.join(",")))
        }
    }

    /// A mark between two values.
    pub fn separator(&mut self, mark: &str) -> String {
        self.lexeme(&format!("SPACE? {} SPACE?", literal(mark)))
    }

    pub fn words(&mut self, words: &[Word], gaps: Gaps) -> String {
        let rules = words.iter().map(|word| match word {
            Word::OneOf(texts) if matches!(texts[..], ["," | ":"]) => self.separator(texts[0]),
            Word::OneOf(texts) => self.ending_with("SPACE?", texts, false),
            Word::Optional(inner) => format!("({})?", self.words(inner, gaps)),
            Word::Name { before, after } => {
                self.lexeme(&format!("SPACE? {}", literal(&format!("{before}{}{after}", gaps.name))))
            }
            Word::Id => ID.into(),
            Word::Key => gaps.key.into(),
            Word::Arguments => gaps.arguments.into(),
        });
        rules.collect::<Vec<_>>().join(" ")
    }
}
