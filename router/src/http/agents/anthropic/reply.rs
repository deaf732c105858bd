//! The message object, and the events that build it up.

use axum::response::sse::Event;
use serde_json::{Value, json};

use crate::http::agents::blocks::{Block, Blocks, Change, Kind};
use crate::http::errors::anthropic_body;
use crate::http::openai::random_id;
use crate::http::replies::{EventWriter, typed_event};
use crate::inference::{Ending, Generation, Piece, StopReason};
use crate::types::error::RequestError;

pub struct MessageWriter {
    pub blocks: Blocks,
    id: String,
    model: String,
    max_tokens: Option<usize>,
}

fn content(block: &Block, text: &str) -> Value {
    match &block.kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Text => json!({"type": "text", "text": text}),
        Kind::Call { name } => {
            // A call that the limit cut short has no input, and `stop_reason` says so.
            let input = serde_json::from_str(text).unwrap_or_else(|_| json!({}));
            json!({"type": "tool_use", "id": block.id, "name": name, "input": input})
        }
    }
}

fn usage(generation: &Generation) -> Value {
    let (output, cached) = (&generation.outputs[0], generation.cached_tokens());
    json!({
        "input_tokens": output.prompt.tokens.len() - cached, "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0, "output_tokens": output.token_count,
    })
}

impl MessageWriter {
    pub fn new(model: String, max_tokens: Option<usize>) -> Self {
        Self { blocks: Blocks::default(), id: format!("msg_{}", random_id(24)), model, max_tokens }
    }

    pub fn result(&self, generation: &Generation) -> Value {
        let mut message = self.empty_message(generation);
        message["content"] = self.blocks.list.iter().map(|block| content(block, &block.text)).collect();
        (message["stop_reason"], message["stop_sequence"]) = self.stop(generation);
        message
    }

    fn empty_message(&self, generation: &Generation) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model,
            "adapter_digest": generation.adapter_digest(), "content": [], "stop_reason": null,
            "stop_sequence": null, "usage": usage(generation),
        })
    }

    fn stop(&self, generation: &Generation) -> (Value, Value) {
        let output = &generation.outputs[0];
        let reason = match (output.ending, &output.stop_reason) {
            _ if output.has_called() => "tool_use",
            (_, Some(StopReason::Text(stop))) => return ("stop_sequence".into(), stop.as_str().into()),
            (Some(Ending::Length), _) if self.max_tokens > Some(output.token_count) => {
                "model_context_window_exceeded"
            }
            (Some(Ending::Length | Ending::Repetition), _) => "max_tokens",
            _ => "end_turn",
        };
        (reason.into(), Value::Null)
    }

    fn describe(&self, change: Change) -> Value {
        match change {
            Change::Opened(index) => {
                let block = content(&self.blocks.list[index], "");
                json!({"type": "content_block_start", "index": index, "content_block": block})
            }
            Change::Grew(index, text) => {
                let delta = match self.blocks.list[index].kind {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                json!({"type": "content_block_delta", "index": index, "delta": delta})
            }
            Change::Closed(index) => json!({"type": "content_block_stop", "index": index}),
        }
    }
}

impl EventWriter for MessageWriter {
    fn piece(&mut self, generation: &Generation, piece: Piece) -> Vec<Event> {
        let mut events = Vec::new();
        // Only now is it known how much of the prompt was cached.
        if generation.outputs[0].token_count == 1 {
            events.push(json!({"type": "message_start", "message": self.empty_message(generation)}));
        }
        let changes = self.blocks.push(piece);
        events.extend(changes.into_iter().map(|change| self.describe(change)));
        if generation.is_finished() {
            let (reason, sequence) = self.stop(generation);
            let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
            events.push(json!({"type": "message_delta", "delta": delta, "usage": usage(generation)}));
            events.push(json!({"type": "message_stop"}));
        }
        events.iter().map(typed_event).collect()
    }

    fn failure(&mut self, _: &Generation, error: RequestError) -> Vec<Event> {
        vec![typed_event(&json!(anthropic_body(error)))]
    }
}
