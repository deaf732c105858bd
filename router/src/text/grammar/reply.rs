//! The grammar of a whole reply. It only forbids what is invalid: a model may lay its calls out as it likes.

use super::lark::{Gaps, ID, Lark, any_of, literal};
use super::schema::{check_schema, library_rule};
use super::values::ValueRules;
use super::{Constraint, unenforceable};
use crate::text::reply::{
    Arguments, Beginning, CallRules, Function, Notation, ReplyRules, Word, around_arguments, markers,
};
use crate::types::error::Result;

/// After the reasoning. The parser drops them.
const LINE_BREAKS: &str = r"/\n{1,4}/?";

pub fn reply_rule(lark: &mut Lark, rules: &ReplyRules, constraint: Option<&Constraint>) -> Result<String> {
    let prefix = rules.answer_prefix();
    let calls = rules.calls.as_ref().map(|calls| Calls::new(lark, calls)).transpose()?;
    let mut bodies = Vec::new();
    if rules.allows_answer() {
        let answer = match (constraint, &calls) {
            (Some(constraint), _) => constraint.rule(lark)?,
            (None, Some(calls)) => {
                calls.in_free_text(lark, rules.reasoning.map_or(&[], |it| markers(&it.open)))
            }
            (None, None) => "TEXT?".into(),
        };
        bodies.push(format!("{} {answer}", lark.words(prefix, Gaps::default())));
    }
    if let Some(calls) = calls.filter(|_| !rules.begins_with_free_text()) {
        let open = if prefix.is_empty() { &calls.rules.format.open[..] } else { &[] };
        bodies.push(format!("{} {}", lark.words(open, Gaps::default()), calls.list(lark)));
    }
    let body = any_of(bodies);

    let Some(format) = rules.reasoning else { return Ok(body) };
    let reasoning = format!(
        "{} {} {} {LINE_BREAKS}",
        lark.text_with_special_tokens(markers(&format.close)),
        lark.ending_with("TEXT?", markers(&format.close), true),
        lark.words(&format.close[1..], Gaps::default()),
    );
    Ok(match rules.beginning {
        Beginning::InReasoning => format!("{reasoning} {body}"),
        Beginning::MayReason => {
            // Free text would otherwise swallow the marker.
            let marker = lark.ending_with("SPACE?", markers(&format.open), prefix.is_empty());
            format!("({marker} {} {reasoning})? {body}", lark.words(&format.open[1..], Gaps::default()))
        }
        Beginning::AfterReasoning => format!("{LINE_BREAKS} {body}"),
        Beginning::InAnswer => body,
    })
}

struct Calls<'a> {
    rules: &'a CallRules,
    /// A rule for each function.
    arguments: Vec<String>,
}

impl<'a> Calls<'a> {
    fn new(lark: &mut Lark, rules: &'a CallRules) -> Result<Self> {
        let arguments = rules.choice.functions.iter().map(|function| {
            arguments_rule(lark, function, &rules.format.arguments).map_err(|error| {
                unenforceable(&format!("tools[{}].function.parameters", function.index), &error)
            })
        });
        Ok(Self { rules, arguments: arguments.collect::<Result<_>>()? })
    }

    fn gaps(&self) -> impl Iterator<Item = Gaps<'_>> {
        let functions = self.rules.choice.functions.iter().zip(&self.arguments);
        functions.map(|(function, arguments)| Gaps { name: &function.name, arguments, key: "" })
    }

    /// From the first call to the reply's end.
    fn list(&self, lark: &mut Lark) -> String {
        format!("{} {}", self.call(lark), self.after_first(lark))
    }

    fn call(&self, lark: &mut Lark) -> String {
        let forms = self.rules.format.calls.iter().map(|words| {
            // What all functions share is written once, which keeps the parser's rows short.
            let is_own = |word: &Word| matches!(word, Word::Name { .. } | Word::Arguments);
            let (shared, own) = words.split_at(words.iter().position(is_own).unwrap_or(0));
            let own = any_of(self.gaps().map(|gaps| lark.words(own, gaps)));
            format!("{} {own}", lark.words(shared, Gaps::default()))
        });
        let call = any_of(forms);
        lark.rule(&call)
    }

    fn after_first(&self, lark: &mut Lark) -> String {
        let (format, call) = (self.rules.format, self.call(lark));
        let between = format.between.as_ref().filter(|_| self.rules.choice.allows_several);
        let more = between.map(|words| format!("({} {call})*", lark.words(words, Gaps::default())));
        format!("{} {} SPACE?", more.unwrap_or_default(), lark.words(&format.close, Gaps::default()))
    }

    /// Any text, which may end in calls. `reserved` are markers that it may not hold.
    fn in_free_text(&self, lark: &mut Lark, reserved: &[&str]) -> String {
        let format = self.rules.format;
        let text = lark.text_with_special_tokens(&[markers(&format.open), reserved].concat());
        let calls = match format.open.split_first().filter(|_| !format.is_bare()) {
            Some((_, rest)) => {
                let marker = lark.ending_with("TEXT?", markers(&format.open), true);
                format!("{marker} {} {}", lark.words(rest, Gaps::default()), self.list(lark))
            }
            None => {
                let (head, tail) = around_arguments(&format.calls[0]);
                let first = any_of(self.gaps().map(|gaps| {
                    let head = lark.lazy_lexeme(&format!("TEXT? {}", as_lexeme(head, gaps.name)));
                    format!("{head} {} {}", gaps.arguments, lark.words(tail, gaps))
                }));
                format!("{first} {}", self.after_first(lark))
            }
        };
        format!("{text} (TEXT | {calls})?")
    }
}

/// In free text the parser takes these words for a call at any distance, so the grammar must too.
fn as_lexeme(words: &[Word], name: &str) -> String {
    let parts = words.iter().map(|word| match word {
        Word::OneOf(texts) => any_of(texts.iter().map(|text| literal(text))),
        Word::Optional(inner) => format!("({})?", as_lexeme(inner, name)),
        Word::Name { before, after } => literal(&format!("{before}{name}{after}")),
        Word::Id | Word::Key | Word::Arguments => ID.into(),
    });
    parts.collect::<Vec<_>>().join(r" /[ \t\r\n]*/ ")
}

fn arguments_rule(lark: &mut Lark, function: &Function, format: &Arguments) -> anyhow::Result<String> {
    let schema = check_schema(function.parameters.clone())?;
    let (rule, unenforced) = ValueRules::arguments(lark, &schema, format);
    match (unenforced.filter(|_| function.is_strict), format) {
        (None, _) => Ok(rule),
        // llguidance enforces a few more keywords, at the price of the schema's order.
        (Some(_), Arguments::Object(Notation::Json)) => Ok(format!("SPACE? {}", library_rule(lark, schema)?)),
        (Some(keyword), _) => anyhow::bail!("{keyword}, in the way that this model writes calls"),
    }
}
