//! Chat templates, in the environment that transformers gives them.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error as JinjaError, ErrorKind as JinjaErrorKind};
use serde_json::{Map, Value};

use super::python_json::JsonStyle;
use super::python_values;
use crate::error::{ErrorKind, Result};

/// Instructions for one rendering: far more than the longest chat needs, yet about a second's work.
const FUEL: u64 = 20_000_000;

#[derive(Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
}

pub struct ChatTemplates {
    environment: Environment<'static>,
    sources: BTreeMap<String, String>,
    special_tokens: Map<String, Value>,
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
        Ok(Self { environment, sources, special_tokens })
    }

    fn name(&self, has_tools: bool) -> &'static str {
        if has_tools && self.sources.contains_key("tool_use") { "tool_use" } else { "default" }
    }

    /// Empty if the model has no template.
    pub fn source(&self, has_tools: bool) -> &str {
        self.sources.get(self.name(has_tools)).map_or("", String::as_str)
    }

    /// The prompt for the assistant's next turn.
    pub fn render(&self, conversation: Conversation) -> Result<String> {
        let name = self.name(conversation.tools.is_some());
        if !self.sources.contains_key(name) {
            let cause =
                "the model has no chat template. Send a plain prompt, or start with --tokenizer-config-path";
            return Err(ErrorKind::Template.because(cause));
        }
        let failure = |error: JinjaError| {
            let cause = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            ErrorKind::Template.because(format!("the chat template cannot render `messages`: {cause}"))
        };
        let template = self.environment.get_template(name).map_err(failure)?;
        if !conversation.variables.contains_key("guideline")
            && self.sources[name].contains("guideline")
            && template.undeclared_variables(false).contains("guideline")
        {
            let complaint = "is required by this model's chat template";
            return Err(ErrorKind::MissingTemplateVariable.in_field("guideline", complaint));
        }
        let mut context = self.special_tokens.clone();
        context.insert("documents".into(), Value::Null);
        context.insert("add_generation_prompt".into(), true.into());
        context.extend(conversation.variables);
        context.insert("messages".into(), conversation.messages.into());
        context.insert("tools".into(), conversation.tools.into());
        template.render(Serde(&context)).map_err(failure)
    }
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
    let indent = indent.map(|indent| indent.as_usize().map_or_else(|| indent.to_string(), |n| " ".repeat(n)));
    let (item_separator, key_separator) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([item, key]) => (item.clone(), key.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    let mut json = match serde_json::to_value(value) {
        Ok(json) => json,
        Err(error) => return raise_exception(error.to_string()),
    };
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    options.assert_all_used()?;
    Ok(JsonStyle { ensure_ascii, indent, item_separator, key_separator }.dumps(&json))
}
