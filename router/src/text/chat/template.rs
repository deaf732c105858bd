//! Chat templates, in the environment that transformers gives them.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error as JinjaError, ErrorKind as JinjaErrorKind};
use moka::sync::Cache;
use serde_json::{Map, Value};

use super::probe::Traits;
use super::python_json::JsonStyle;
use super::python_values;
use crate::types::error::{ErrorKind, RequestError, Result};

/// minijinja takes one fuel for an instruction, or for 64 bytes that a template makes. A million is some
/// tens of milliseconds' work.
const FUEL: u64 = 8_000_000;
const MAX_OUTPUT_BYTES: usize = 8 << 20;
const MAX_JSON_DEPTH: usize = 128;
const REMEMBERED_PROBES: u64 = 32;

pub struct ChatTemplates {
    environment: Environment<'static>,
    sources: BTreeMap<String, String>,
    special_tokens: Map<String, Value>,
    traits: Cache<blake3::Hash, Arc<Traits>>,
}

impl ChatTemplates {
    pub fn new(
        sources: BTreeMap<String, String>,
        special_tokens: Map<String, Value>,
    ) -> anyhow::Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_debug(false);
        python_values::add_to(&mut environment);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", raise_exception);
        environment.add_function("strftime_now", strftime_now);
        // Compiled on first use, so that a broken template fails chats and not the start.
        let loadable = sources.clone();
        environment
            .set_loader(move |name| Ok(loadable.get(name).map(|source| without_generation_tags(source))));
        Ok(Self { environment, sources, special_tokens, traits: Cache::new(REMEMBERED_PROBES) })
    }

    fn name(&self, has_tools: bool) -> &'static str {
        if has_tools && self.sources.contains_key("tool_use") { "tool_use" } else { "default" }
    }

    pub(super) fn remembered_traits(&self, key: blake3::Hash, find: impl FnOnce() -> Traits) -> Arc<Traits> {
        self.traits.get_with(key, || Arc::new(find()))
    }

    /// Refuses a chat that no messages could mend.
    pub(super) fn check(&self, has_tools: bool, variables: &Map<String, Value>) -> Result<()> {
        let name = self.name(has_tools);
        let Some(source) = self.sources.get(name) else {
            let cause =
                "the model has no chat template. Send a plain prompt, or start with --tokenizer-config-path";
            return Err(ErrorKind::Template.because(cause));
        };
        let template = self.environment.get_template(name).map_err(failure)?;
        // The search only spares most chats the look at the template's variables.
        if !variables.contains_key("guideline")
            && source.contains("guideline")
            && template.undeclared_variables(false).contains("guideline")
        {
            let complaint = "is required by this model's chat template";
            return Err(ErrorKind::MissingTemplateVariable.in_field("guideline", complaint));
        }
        Ok(())
    }

    /// As transformers' `apply_chat_template` does by default: no turn is begun after the messages.
    pub fn render_as_given(&self, messages: Vec<Value>, mut variables: Map<String, Value>) -> Result<String> {
        variables.entry("add_generation_prompt").or_insert(false.into());
        self.check(false, &variables)?;
        self.render(messages, None, &variables)
    }

    /// Unless the variables say otherwise, it ends with the start of the assistant's next turn.
    pub(super) fn render(
        &self,
        messages: Vec<Value>,
        tools: Option<Vec<Value>>,
        variables: &Map<String, Value>,
    ) -> Result<String> {
        let template = self.environment.get_template(self.name(tools.is_some())).map_err(failure)?;
        let mut context = self.special_tokens.clone();
        context.insert("documents".into(), Value::Null);
        context.insert("add_generation_prompt".into(), true.into());
        context.extend(variables.clone());
        context.insert("messages".into(), messages.into());
        context.insert("tools".into(), tools.into());
        let prompt = template.render(Serde(&context)).map_err(failure)?;
        if prompt.len() > MAX_OUTPUT_BYTES {
            let cause = format!("the chat template wrote over {MAX_OUTPUT_BYTES} bytes. Send fewer messages");
            return Err(ErrorKind::Template.because(cause));
        }
        Ok(prompt)
    }
}

fn failure(error: JinjaError) -> RequestError {
    let cause = match error.kind() {
        JinjaErrorKind::OutOfFuel => "it takes too much work. Send fewer messages".into(),
        _ => error.detail().map_or_else(|| error.to_string(), str::to_owned),
    };
    ErrorKind::Template.because(format!("the chat template cannot render `messages`: {cause:.1000}"))
}

/// `{% generation %}` only marks text for training. A block that always runs treats the white space
/// around it in the same way.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |after_opening: &str| {
        let tag = after_opening.split_once("%}").map_or("", |(tag, _)| tag);
        match tag.trim_matches(|character: char| character.is_whitespace() || "+-".contains(character)) {
            "generation" => after_opening.replacen("generation", "if true", 1),
            "endgeneration" => after_opening.replacen("endgeneration", "endif", 1),
            _ => after_opening.into(),
        }
    };
    // Jinja2 also reads every kind of line ending as "\n".
    source.replace("\r\n", "\n").split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

fn raise_exception(message: String) -> Result<String, JinjaError> {
    Err(JinjaError::new(JinjaErrorKind::InvalidOperation, message))
}

fn strftime_now(format: &str) -> Result<String, JinjaError> {
    jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
        .or_else(|error| raise_exception(error.to_string()))
}

fn tojson(value: &minijinja::Value, options: Kwargs) -> Result<String, JinjaError> {
    let indent = options.get::<Option<minijinja::Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| {
        indent.as_usize().map_or_else(|| indent.to_string(), |n| " ".repeat(n.min(MAX_OUTPUT_BYTES)))
    });
    let (item_separator, key_separator) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([item, key]) => (item.clone(), key.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let style = JsonStyle { ensure_ascii, indent, item_separator, key_separator };
    if room_after(value, &style, 0, MAX_OUTPUT_BYTES).is_none() {
        return raise_exception(format!(
            "tojson may write {MAX_OUTPUT_BYTES} bytes, {MAX_JSON_DEPTH} levels deep"
        ));
    }
    let mut json = match serde_json::to_value(value) {
        Ok(json) => json,
        Err(error) => return raise_exception(error.to_string()),
    };
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(style.dumps(&json))
}

/// Roughly what writing `value` leaves of `room`. Fuel does not cover a filter's own work, and a list that
/// holds another twice, over and over, costs a template next to nothing.
fn room_after(value: &minijinja::Value, style: &JsonStyle, depth: usize, room: usize) -> Option<usize> {
    let indent = style.indent.as_ref().map_or(0, String::len) * depth;
    let framing = 4 + indent + style.item_separator.len() + style.key_separator.len();
    let room = room.checked_sub(framing + value.as_str().map_or(0, str::len))?;
    let inner = |room, item: &minijinja::Value| room_after(item, style, depth + 1, room);
    match value.kind() {
        _ if depth > MAX_JSON_DEPTH => None,
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter().ok()?.try_fold(room, |room, it| inner(room, &it))
        }
        ValueKind::Map => value
            .try_iter()
            .ok()?
            .try_fold(room, |room, key| inner(inner(room, &key)?, &value.get_item(&key).ok()?)),
        _ => Some(room),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_that_would_not_end_or_not_fit_is_refused() {
        let doubled = "{% set it = namespace(x=[1]) %}{% for _ in range(60) %}{% set it.x = [it.x, it.x] %}\
                       {% endfor %}{{ it.x | tojson }}";
        for (source, words) in [
            ("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", "too much work"),
            ("{{ 'a' * 9000000 }}", "wrote over"),
            ("{{ [[1]] | tojson(indent=1000000000000) }}", "tojson may write"),
            (doubled, "tojson may write"),
        ] {
            let templates =
                ChatTemplates::new([("default".into(), source.into())].into(), Map::new()).unwrap();
            let refusal = templates.render(Vec::new(), None, &Map::new()).unwrap_err().message;
            assert!(refusal.contains(words), "{source}: {refusal}");
        }
    }
}
