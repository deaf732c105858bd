//! The response object, and the events that build it up.

use axum::response::sse::Event;
use serde_json::{Value, json};

use crate::http::agents::blocks::{Blocks, Change, Kind};
use crate::http::errors::openai_body;
use crate::http::openai::chat_reply::ChosenToken;
use crate::http::openai::{random_id, unix_time};
use crate::http::replies::{EventWriter, typed_event};
use crate::inference::{Ending, Generation, Piece};
use crate::types::error::RequestError;

pub struct ResponseWriter {
    /// As it is before the first token.
    response: Value,
    blocks: Blocks,
    top_logprobs: Option<usize>,
    /// Of the tokens that added to a message, with its index.
    logprobs: Vec<(usize, Value)>,
    /// Of those whose text is held back, so that it is not yet known where they belong.
    undecided: Vec<ChosenToken>,
    sequence_number: usize,
}

/// The request's settings that a response repeats.
pub fn settings_of(request: &Value) -> Value {
    let mut settings = json!({
        "instructions": null, "max_output_tokens": null, "metadata": null, "parallel_tool_calls": true,
        "reasoning": null, "temperature": null, "text": {"format": {"type": "text"}}, "tool_choice": "auto",
        "tools": [], "top_p": null,
    });
    for (name, value) in settings.as_object_mut().into_iter().flatten() {
        if !request[name].is_null() {
            *value = request[name].clone();
        }
    }
    settings
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

fn is_cut_short(generation: &Generation) -> bool {
    matches!(generation.outputs[0].ending, Some(Ending::Length | Ending::Repetition))
}

impl ResponseWriter {
    pub fn new(settings: Value, model: String, generation: &Generation, top_logprobs: Option<usize>) -> Self {
        let response = json!({
            "id": format!("resp_{}", random_id(24)), "object": "response", "created_at": unix_time(),
            "model": model, "adapter_digest": generation.adapter_digest(), "status": "in_progress",
            "store": false, "error": null, "incomplete_details": null, "output": [], "usage": null,
        });
        let response = merged(response, settings);
        Self {
            response,
            blocks: Blocks::default(),
            top_logprobs,
            logprobs: Vec::new(),
            undecided: Vec::new(),
            sequence_number: 0,
        }
    }

    pub fn opening_events(&mut self) -> Vec<Event> {
        let response = json!({"response": self.response});
        ["created", "in_progress"].map(|name| self.event(name, response.clone())).into()
    }

    pub fn take(&mut self, generation: &Generation, piece: Piece) -> Vec<Change> {
        let describe = |count| ChosenToken::new(&piece.token.scored, count, &generation.vocabulary, |_| None);
        self.undecided.extend(self.top_logprobs.filter(|_| !piece.token.special).map(describe));
        let changes = self.blocks.push(piece);
        for change in &changes {
            if let Change::Grew(index, _) = *change {
                let tokens = self.undecided.drain(..).filter(|_| self.blocks.list[index].kind == Kind::Text);
                self.logprobs.extend(tokens.map(|token| (index, json!(token))));
            }
        }
        changes
    }

    pub fn result(&self, generation: &Generation) -> Value {
        let (input_tokens, output_tokens) =
            (generation.outputs[0].prompt.tokens.len(), generation.outputs[0].token_count);
        let output: Vec<_> = (0..self.blocks.list.len()).map(|index| self.item(index, generation)).collect();
        let is_short = is_cut_short(generation);
        let result = json!({
            "status": if is_short { "incomplete" } else { "completed" },
            "incomplete_details": is_short.then(|| json!({"reason": "max_output_tokens"})),
            "output": output,
            "usage": {
                "input_tokens": input_tokens,
                "input_tokens_details": {"cached_tokens": generation.cached_tokens(), "cache_write_tokens": 0},
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.blocks.reasoning_tokens},
                "total_tokens": input_tokens + output_tokens,
            },
        });
        merged(self.response.clone(), result)
    }

    fn id_of(&self, index: usize) -> String {
        let block = &self.blocks.list[index];
        let prefix = match block.kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call { .. } => "fc",
        };
        format!("{prefix}_{}", block.id)
    }

    fn logprobs_of(&self, index: usize) -> Vec<&Value> {
        self.logprobs.iter().filter(|(owner, _)| *owner == index).map(|(_, token)| token).collect()
    }

    /// A call has none.
    fn part(&self, index: usize, is_whole: bool) -> Option<Value> {
        let block = &self.blocks.list[index];
        let (text, logprobs) =
            if is_whole { (&block.text[..], self.logprobs_of(index)) } else { ("", Vec::new()) };
        match block.kind {
            Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Kind::Text => {
                Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}))
            }
            Kind::Call { .. } => None,
        }
    }

    fn empty_item(&self, index: usize) -> Value {
        let block = &self.blocks.list[index];
        let own = match &block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": []}),
            Kind::Text => json!({"type": "message", "role": "assistant", "content": []}),
            Kind::Call { name } => {
                json!({"type": "function_call", "call_id": block.id, "name": name, "arguments": ""})
            }
        };
        merged(json!({"id": self.id_of(index), "status": "in_progress"}), own)
    }

    fn item(&self, index: usize, generation: &Generation) -> Value {
        let is_short = index + 1 == self.blocks.list.len() && is_cut_short(generation);
        let mut item = self.empty_item(index);
        item["status"] = if is_short { "incomplete" } else { "completed" }.into();
        match self.part(index, true) {
            Some(part) => item["content"] = json!([part]),
            None => item["arguments"] = self.blocks.list[index].text.as_str().into(),
        }
        item
    }

    /// Each event as its name and its fields.
    fn describe(
        &self,
        change: Change,
        generation: &Generation,
        new_logprobs: &[&Value],
    ) -> Vec<(String, Value)> {
        let (Change::Opened(index) | Change::Grew(index, _) | Change::Closed(index)) = change;
        let block = &self.blocks.list[index];
        let inner = |name: &str, fields| {
            let place = json!({"item_id": self.id_of(index), "output_index": index, "content_index": 0});
            Some((name.to_owned(), merged(place, fields)))
        };
        let outer =
            |name: &str, item: Value| Some((name.to_owned(), json!({"output_index": index, "item": item})));
        let part = |name, is_whole| inner(name, json!({"part": self.part(index, is_whole)?}));
        let (stream, whole) = match &block.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call { .. } => ("function_call_arguments", "arguments"),
        };
        let events = match change {
            Change::Opened(_) => {
                vec![outer("output_item.added", self.empty_item(index)), part("content_part.added", false)]
            }
            Change::Grew(_, delta) => {
                vec![inner(&format!("{stream}.delta"), json!({"delta": delta, "logprobs": new_logprobs}))]
            }
            Change::Closed(_) => vec![
                inner(
                    &format!("{stream}.done"),
                    json!({whole: block.text, "logprobs": self.logprobs_of(index)}),
                ),
                part("content_part.done", true),
                outer("output_item.done", self.item(index, generation)),
            ],
        };
        events.into_iter().flatten().collect()
    }

    fn event(&mut self, name: &str, fields: Value) -> Event {
        self.sequence_number += 1;
        let head = json!({"type": format!("response.{name}"), "sequence_number": self.sequence_number - 1});
        typed_event(&merged(head, fields))
    }
}

impl EventWriter for ResponseWriter {
    fn piece(&mut self, generation: &Generation, piece: Piece) -> Vec<Event> {
        let known = self.logprobs.len();
        let changes = self.take(generation, piece);
        let new_logprobs: Vec<_> = self.logprobs[known..].iter().map(|(_, token)| token).collect();
        let mut events: Vec<_> =
            changes.into_iter().flat_map(|it| self.describe(it, generation, &new_logprobs)).collect();
        if generation.is_finished() {
            let name = if is_cut_short(generation) { "incomplete" } else { "completed" };
            events.push((name.into(), json!({"response": self.result(generation)})));
        }
        events.into_iter().map(|(name, fields)| self.event(&name, fields)).collect()
    }

    fn failure(&mut self, _: &Generation, error: RequestError) -> Vec<Event> {
        let details = json!({"code": "server_error", "message": error.message});
        let response = merged(self.response.clone(), json!({"status": "failed", "error": details}));
        // OpenAI's client raises an error for an event that has one at its top.
        vec![self.event("failed", json!({"response": response, "error": openai_body(error).error}))]
    }
}
