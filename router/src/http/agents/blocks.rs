//! An assistant's reply as blocks, of which only the last may still grow.

use crate::http::openai::random_id;
use crate::inference::Piece;
use crate::text::{CALL_ID_LENGTH, ReplyPart};

#[derive(Clone, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { name: String },
}

pub struct Block {
    pub kind: Kind,
    pub id: String,
    /// For a call, its arguments as JSON.
    pub text: String,
}

/// With the block's index.
pub enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

#[derive(Default)]
pub struct Blocks {
    pub list: Vec<Block>,
    /// Up to the last token that added to the reasoning.
    pub reasoning_tokens: usize,
    tokens: usize,
}

impl Blocks {
    pub fn push(&mut self, piece: Piece) -> Vec<Change> {
        self.tokens += 1;
        let mut changes = Vec::new();
        for part in piece.parts.unwrap_or_else(|| vec![ReplyPart::Text(piece.text)]) {
            let (kind, text) = match part {
                ReplyPart::Reasoning(text) => (Some(Kind::Reasoning), text),
                ReplyPart::Text(text) => (Some(Kind::Text), text),
                ReplyPart::Arguments(text) => (None, text),
                ReplyPart::Call { name } => {
                    self.open(Kind::Call { name }, &mut changes);
                    continue;
                }
            };
            if text.is_empty() {
                continue;
            }
            if kind == Some(Kind::Reasoning) {
                self.reasoning_tokens = self.tokens;
            }
            if let Some(kind) = kind.filter(|kind| self.list.last().is_none_or(|last| last.kind != *kind)) {
                self.open(kind, &mut changes);
            }
            if let Some(last) = self.list.last_mut() {
                last.text += &text;
                changes.push(Change::Grew(self.list.len() - 1, text));
            }
        }
        if piece.ending.is_some() {
            // Clients read the first block without asking whether there is one.
            if self.list.is_empty() {
                self.open(Kind::Text, &mut changes);
            }
            changes.push(Change::Closed(self.list.len() - 1));
        }
        changes
    }

    fn open(&mut self, kind: Kind, changes: &mut Vec<Change>) {
        changes.extend(self.list.len().checked_sub(1).map(Change::Closed));
        changes.push(Change::Opened(self.list.len()));
        self.list.push(Block { kind, id: random_id(CALL_ID_LENGTH), text: String::new() });
    }
}
