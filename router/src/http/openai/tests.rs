//! No body may panic a parser, or get values past it that later stages rule out.

use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::conversation::read_conversation;
use super::request::{Prompts, Settings, SharedFields};
use crate::http::mutations::{LIMITS, body, mutated, seeded};
use crate::inference::Job;
use crate::text::ChatTemplates;
use crate::types::error::Result;

/// It shows so little that the messages must be rewritten.
static TEMPLATES: LazyLock<ChatTemplates> = LazyLock::new(|| {
    let source = "{% for it in messages if it.role in ('user', 'assistant') %}{{ it.content }}{% endfor %}";
    ChatTemplates::new([("default".into(), source.into())].into(), Default::default()).unwrap()
});

fn valid() -> Value {
    let schema = json!({"type": "object", "properties": {"a": {"format": "path"}}, "required": ["a"]});
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{\"a\": 1e30}"}});
    json!({
        "model": "a/b", "adapter_id": "", "n": 2, "seed": -1, "stop": ["x"], "temperature": 2, "top_p": 0,
        "bad_words": ["a"], "repetition_detection": {"max_pattern_size": 2, "min_count": 2},
        "logit_bias": {"5": 1}, "stream_options": {"include_usage": true}, "prompt": [[1, 2]],
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": {"function": {"name": "f"}},
        "messages": [
            {"role": "user", "content": [
                {"type": "text", "text": "Hello"},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}},
            ]},
            {"role": "assistant", "content": null, "tool_calls": [call]},
        ],
    })
}

fn read(json: Value) -> Result<Job> {
    let mut body = body(json);
    SharedFields::check(&body)?;
    let shared: SharedFields = body.parse()?;
    let settings = Settings { base_model: "base".into(), limits: LIMITS, openai: Default::default() };
    let conversation = read_conversation(&mut body, &settings)?;
    conversation.render(&TEMPLATES, None, Some("<image>"))?;
    Ok(Job {
        inputs: field::<Prompts>(&body.json, "prompt")?.into_inputs("prompt", 8)?,
        copies: shared.choice_count()?,
        ..shared.into_job(&settings, Default::default(), true)?
    })
}

fn field<T: serde::de::DeserializeOwned>(json: &Value, name: &str) -> Result<T> {
    body(json[name].clone()).parse()
}

#[test]
fn the_body_to_be_mutated_is_valid() {
    assert_eq!(read(valid()).unwrap().adapter.id.unwrap(), "a/b");
}

proptest! {
    #![proptest_config(seeded())]
    #[test]
    fn any_body_is_refused_or_within_the_limits(json in mutated(valid())) {
        if let Some(Ok(Job { inputs, copies, output, sampling, .. })) = json.map(read) {
            prop_assert!(!inputs.is_empty() && (1..=128).contains(&copies));
            prop_assert!(output.stops.iter().all(|stop| !stop.is_empty()));
            prop_assert!(sampling.logit_bias.values().all(|bias| bias.abs() <= 100.0));
            prop_assert!(!sampling.do_sample || sampling.temperature.is_normal());
        }
    }
}
