//! Gives a conversation's images to its chat template.

use serde_json::{Value, json};

use super::history::Adaptation;
use super::probe::Probe;
use crate::text::images::{ImageList, ImageSource, Segment};

pub fn are_taken(probe: &Probe, placeholder: &str) -> bool {
    let question = [json!({"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]})];
    probe.render(&Adaptation::default(), &question, json!({})).contains(placeholder)
}

/// Replaces the marks in adapted messages, and returns the images in the order of the prompt.
///
/// A user's images become parts, as in transformers. Templates seldom take parts from other roles, and an
/// adapter's may take none, so there the placeholder is written into the text.
pub fn place(
    messages: &mut [Value],
    mut images: ImageList,
    placeholder: &str,
    takes_parts: bool,
) -> Vec<ImageSource> {
    let mut shown = Vec::new();
    for message in messages {
        let as_parts = takes_parts && message["role"] == "user";
        let content = &mut message["content"];
        let pointer = if content.is_array() { "/0/text" } else { "" };
        let Some(Value::String(text)) = content.pointer_mut(pointer) else { continue };
        if !images.is_marked_in(text) {
            continue;
        }
        if !as_parts {
            *text = images.write_placeholders(text, placeholder, &mut shown);
            continue;
        }
        let part = |segment| match segment {
            Segment::Text(text) => json!({"type": "text", "text": text}),
            Segment::Image(source) => {
                shown.push(source);
                json!({"type": "image"})
            }
        };
        *content = images.split(text).into_iter().map(part).collect();
    }
    shown
}
