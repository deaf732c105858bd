//! Sees to it that a template shows every message of one conversation. The probes cover the usual orders of
//! roles; any other is rendered with a mark in place of each text.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::history::{Adaptation, calls, text};
use super::probe::{Probe, Traits};
use crate::text::reply::BARE_CALLS;
use crate::types::error::{Result, invalid};

const MARK: &str = "skeleton7mark";

struct Skeleton {
    messages: Vec<Value>,
    /// For each mark, the index of its message.
    owners: Vec<usize>,
}

impl Skeleton {
    fn of(messages: &[Value], has_channels: bool) -> Self {
        let mut owners = Vec::new();
        let marked = messages.iter().enumerate().map(|(index, message)| {
            let mut mark = || {
                owners.push(index);
                format!("{MARK}{}x", owners.len() - 1)
            };
            // With channels, text beside a call is reasoning, which templates drop once its turn is over.
            let is_reasoning = has_channels && !calls(message).is_empty();
            let content =
                if is_reasoning || text(message).trim().is_empty() { String::new() } else { mark() };
            let mut marked = json!({"role": message["role"], "content": content});
            for key in ["name", "tool_call_id", "tool_calls"] {
                if let Some(value) = message.get(key) {
                    marked[key] = value.clone();
                }
            }
            for call in 0..calls(message).len() {
                marked["tool_calls"][call]["function"]["arguments"] = json!({"text": mark()});
            }
            marked
        });
        Self { messages: marked.collect(), owners }
    }

    /// The first message that the rendering lacks.
    fn missing_from(&self, rendered: &str) -> Option<usize> {
        let shown: HashSet<usize> =
            rendered.split(MARK).skip(1).filter_map(|rest| rest.split_once('x')?.0.parse().ok()).collect();
        (0..self.owners.len()).find(|mark| !shown.contains(mark)).map(|mark| self.owners[mark])
    }
}

/// An optional system message, and then the user and the assistant in turn.
fn is_plain(messages: &[Value]) -> bool {
    let turns = messages.iter().skip(usize::from(messages.first().is_some_and(|it| it["role"] == "system")));
    let mut expected = turns.zip(["user", "assistant"].into_iter().cycle()).peekable();
    expected.peek().is_some()
        && expected.all(|(message, role)| message["role"] == role && calls(message).is_empty())
}

/// The template's usual adaptation, with the least that these messages need besides.
pub fn adaptation_for(messages: &[Value], probe: &Probe, traits: &Traits) -> Result<Adaptation> {
    let usual = traits.adaptation.clone();
    if is_plain(messages) {
        return Ok(usual);
    }
    let skeleton = Skeleton::of(messages, traits.reasoning.is_some_and(|it| !it.answer.is_empty()));
    let render = |adaptation: &Adaptation| probe.render(adaptation, &skeleton.messages, json!({}));
    // Some templates take a later system message in one place, though not where the probe has it.
    let lighter = Adaptation { later_system_as_user: false, ..usual.clone() };
    let has_later_system =
        messages.iter().skip(1).any(|it| it["role"] == "system" || it["role"] == "developer");
    if usual.later_system_as_user && has_later_system && skeleton.missing_from(&render(&lighter)).is_none() {
        return Ok(lighter);
    }
    let rendered = render(&usual);
    let Some(missing) = skeleton.missing_from(&rendered) else { return Ok(usual) };

    let as_text = traits.call_format.filter(|it| it.calls == BARE_CALLS.calls).unwrap_or(&BARE_CALLS);
    let changes: [&dyn Fn(&mut Adaptation); 7] = [
        &|it| it.later_system_as_user = true,
        &|it| it.join_repeated_roles = true,
        &|it| it.user_speaks_first = true,
        &|it| it.text_apart_from_calls = true,
        &|it| it.first_system_as_user = true,
        &|it| it.results_as_user = true,
        &|it| it.calls_as_text = Some(as_text),
    ];
    let alone = (0..changes.len()).map(|index| &changes[index..=index]);
    let together = (2..=changes.len()).map(|count| &changes[..count]);
    let mut candidates = alone.chain(together).map(|changes| {
        let mut changed = usual.clone();
        changes.iter().for_each(|change| change(&mut changed));
        changed
    });
    match candidates.find(|changed| skeleton.missing_from(&render(changed)).is_none()) {
        Some(mended) => Ok(mended),
        // The template rejects them, and its own error says why.
        None if rendered.is_empty() => Ok(usual),
        None => Err(invalid(
            &format!("messages[{missing}]"),
            "would be left out by this model's chat template. Put its text in a user's message",
        )),
    }
}
