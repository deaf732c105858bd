//! Rewrites the messages that a chat template would drop or reject, so that the model sees them all.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::to_python_json;
use crate::text::reply::{CallFormat, spell};

/// Mistral's templates refuse any other length.
pub const CALL_ID_LENGTH: usize = 9;

/// What one template needs. By default, messages stay as they are.
#[derive(Clone, Default)]
pub struct Adaptation {
    pub developer_as_system: bool,
    pub first_system_as_user: bool,
    pub later_system_as_user: bool,
    pub short_call_ids: bool,
    pub one_call_a_message: bool,
    pub text_apart_from_calls: bool,
    pub null_beside_calls: bool,
    pub arguments_as_text: bool,
    /// In a format whose calls are JSON objects.
    pub calls_as_text: Option<&'static CallFormat>,
    pub results_as_user: bool,
    pub join_repeated_roles: bool,
    pub content_as_parts: bool,
    pub user_speaks_first: bool,
}

impl Adaptation {
    pub fn apply(&self, mut messages: Vec<Value>) -> Vec<Value> {
        if self.one_call_a_message {
            messages = pair_calls_with_results(messages);
        }
        let (mut called, mut is_leading) = (HashMap::new(), true);
        let mut adapted: Vec<Value> = Vec::new();
        for mut message in messages {
            if self.short_call_ids {
                shorten_ids(&mut message);
            }
            called
                .extend(calls(&message).iter().map(|it| (it["id"].clone(), it["function"]["name"].clone())));
            is_leading &= message["role"] == "system" || message["role"] == "developer";
            self.adapt_role(&mut message, is_leading, &called);
            if self.user_speaks_first
                && message["role"] == "assistant"
                && adapted.iter().all(|it| it["role"] == "system")
            {
                adapted.push(json!({"role": "user", "content": ""}));
            }
            for message in self.adapt_calls(message) {
                let is_repeat = |last: &&mut Value| self.joins(last, &message);
                match adapted.last_mut().filter(is_repeat) {
                    Some(last) => add_paragraph(last, text(&message)),
                    None => adapted.push(message),
                }
            }
        }
        for message in adapted.iter_mut().filter(|it| self.content_as_parts && it["content"].is_string()) {
            message["content"] = json!([{"type": "text", "text": message["content"].take()}]);
        }
        adapted
    }

    fn adapt_role(&self, message: &mut Value, is_leading: bool, called: &HashMap<Value, Value>) {
        if self.developer_as_system && message["role"] == "developer" {
            message["role"] = "system".into();
        }
        if message["role"] == "system"
            && if is_leading { self.first_system_as_user } else { self.later_system_as_user }
        {
            message["role"] = "user".into();
        }
        if self.results_as_user && message["role"] == "tool" {
            let name = called.get(&message["tool_call_id"]).unwrap_or(&message["name"]).as_str();
            let content = format!("The result of {}:\n{}", name.unwrap_or("the call"), text(message));
            *message = json!({"role": "user", "content": content});
        }
    }

    fn adapt_calls(&self, mut message: Value) -> Vec<Value> {
        if calls(&message).is_empty() {
            return vec![message];
        }
        if let Some(format) = self.calls_as_text {
            let written = calls(&message).iter().map(|call| {
                let function = &call["function"];
                to_python_json(&json!({"name": function["name"], "arguments": function["arguments"]}))
            });
            let written = write_calls(written.collect(), format);
            add_paragraph(&mut message, &written);
            message.as_object_mut().map(|fields| fields.shift_remove("tool_calls"));
            return vec![message];
        }
        for call in message["tool_calls"].as_array_mut().into_iter().flatten() {
            if let Some(arguments) = call.pointer_mut("/function/arguments")
                && self.arguments_as_text
                && !arguments.is_string()
            {
                *arguments = to_python_json(arguments).into();
            }
        }
        let words = (self.text_apart_from_calls && !text(&message).is_empty()).then(
            || json!({"role": "assistant", "content": std::mem::replace(&mut message["content"], "".into())}),
        );
        if self.null_beside_calls && text(&message).is_empty() {
            message["content"] = Value::Null;
        }
        words.into_iter().chain([message]).collect()
    }

    fn joins(&self, last: &Value, next: &Value) -> bool {
        let role = &next["role"];
        let must_join = if role == "system" { self.later_system_as_user } else { self.join_repeated_roles };
        let is_plain = |message: &Value| message["content"].is_string() && calls(message).is_empty();
        must_join && last["role"] == *role && role != "tool" && is_plain(last) && is_plain(next)
    }
}

pub fn text(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

fn add_paragraph(message: &mut Value, paragraph: &str) {
    match &mut message["content"] {
        Value::String(content) if !content.is_empty() => content.extend(["\n\n", paragraph]),
        content => *content = paragraph.into(),
    }
}

/// Adds a paragraph to the last message of the user's or, failing that, to the last of all.
pub fn append_to_last_turn(messages: &mut [Value], paragraph: &str) {
    let last =
        messages.iter().rposition(|message| message["role"] == "user").or(messages.len().checked_sub(1));
    if let Some(index) = last {
        add_paragraph(&mut messages[index], paragraph);
    }
}

fn shorten_ids(message: &mut Value) {
    let shorten = |id: &mut Value| {
        if id.as_str().is_none_or(|id| id.len() != CALL_ID_LENGTH) {
            *id = blake3::hash(id.to_string().as_bytes()).to_hex()[..CALL_ID_LENGTH].into();
        }
    };
    if message["role"] == "tool" {
        shorten(&mut message["tool_call_id"]);
    } else if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
        calls.iter_mut().filter(|call| call.is_object()).for_each(|call| shorten(&mut call["id"]));
    }
}

/// Turns a message with several calls into one message for each, followed by that call's result.
fn pair_calls_with_results(messages: Vec<Value>) -> Vec<Value> {
    let (mut paired, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let Some(Value::Array(calls)) = message.get_mut("tool_calls").filter(|calls| calls.get(1).is_some())
        else {
            paired.push(message);
            continue;
        };
        let calls = std::mem::take(calls);
        let order: HashMap<&Value, usize> = calls.iter().map(|call| &call["id"]).zip(0..).collect();
        let mut results =
            Vec::from_iter(std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool")));
        results.sort_by_key(|result| order.get(&result["tool_call_id"]).copied());
        let mut results = results.into_iter();
        for call in calls {
            message["tool_calls"] = json!([call]);
            paired.push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            paired.extend(results.next());
        }
        paired.extend(results);
    }
    paired
}

fn write_calls(calls: Vec<String>, format: &CallFormat) -> String {
    let between = format.between.as_deref().filter(|_| !format.is_bare()).map_or("\n".into(), spell);
    format!("{}{}{}", spell(&format.open), calls.join(&between), spell(&format.close))
}

pub fn complete_tool(tool: &mut Value) {
    for (key, empty) in
        [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))]
    {
        if tool["function"][key].is_null() {
            tool["function"][key] = empty;
        }
    }
}

/// For a model whose chat template does not show it the tools.
pub fn describe_tools(tools: &[Value], format: &'static CallFormat) -> String {
    let functions: Vec<String> = tools.iter().map(|tool| to_python_json(&tool["function"])).collect();
    let list = format!("You can call these functions:\n{}", functions.join("\n"));
    match format.is_bare() {
        true => list + "\nTo call one, reply with only {\"name\": \"NAME\", \"arguments\": {...}}",
        // The model was trained on its own format.
        false => list,
    }
}
