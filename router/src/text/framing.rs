//! The special tokens around a text or a pair of texts, and their truncation, as transformers has them.
//!
//! The tokenizer's own post-processor cannot serve, since it follows the rules for prompts to continue.

use serde::Deserialize;
use tokenizers::Encoding;

use super::TextModel;
use crate::types::error::Result;

#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct Framing {
    /// Before and after a text.
    pub single: [Vec<u32>; 2],
    /// Before, between and after two texts.
    pair: [Vec<u32>; 3],
    /// How many of the tokens between have the first type, if the second text has another.
    second_segment: Option<usize>,
    /// The tokenizer's own.
    pub truncation: Truncation,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub(super) struct Truncation {
    /// With the special tokens, which all stay.
    pub max_tokens: usize,
    /// Whether tokens are dropped from the start.
    pub left: bool,
}

/// An input to a head other than the LM head. The protocol's `NewRequest` documents the two counts.
#[derive(Default)]
pub struct PoolingPrompt {
    pub tokens: Vec<u32>,
    pub second_segment: usize,
    pub instruction_length: usize,
}

impl Truncation {
    pub fn keep(self, tokens: &[u32], count: usize) -> &[u32] {
        let count = count.min(tokens.len());
        if self.left { &tokens[tokens.len() - count..] } else { &tokens[..count] }
    }
}

impl TextModel {
    pub(super) fn frame_text(&self, text: &str, is_framed: bool, cut: Truncation) -> Result<Vec<u32>> {
        let [before, after] = runs(&self.settings.framing.single, is_framed);
        let room = cut.max_tokens.saturating_sub(before.len() + after.len());
        Ok([before, cut.keep(&self.encode_part(text, room, cut.left)?, room), after].concat())
    }

    /// The longer text loses tokens first.
    pub(super) fn frame_pair(
        &self,
        texts: [&str; 2],
        is_framed: bool,
        cut: Truncation,
    ) -> Result<PoolingPrompt> {
        let framing = &self.settings.framing;
        let [before, between, after] = runs(&framing.pair, is_framed);
        let room = cut.max_tokens.saturating_sub(before.len() + between.len() + after.len());
        let first = self.encode_part(texts[0], room, cut.left)?;
        let second = self.encode_part(texts[1], room, cut.left)?;
        let first_is_longer = match first.len().min(second.len()) > room {
            true => self.count_tokens(texts[0])? > self.count_tokens(texts[1])?,
            false => first.len() > second.len(),
        };
        let of_shorter = first.len().min(second.len()).min(room / 2);
        let of_first = if first_is_longer { room - of_shorter } else { of_shorter };
        let (first, second) = (cut.keep(&first, of_first), cut.keep(&second, room - of_first));
        let second_segment =
            framing.second_segment.map(|own| before.len() + first.len() + own.min(between.len()));
        Ok(PoolingPrompt {
            tokens: [before, first, between, second, after].concat(),
            second_segment: second_segment.unwrap_or(0),
            instruction_length: 0,
        })
    }

    /// All of its tokens, and the place among them at which the encoding of the text itself starts.
    pub fn frame_with_offsets(&self, text: &str) -> Result<(Vec<u32>, usize, Encoding)> {
        let ([before, after], encoding) =
            (&self.settings.framing.single, self.encode_with_offsets(text, false)?);
        Ok(([before, encoding.get_ids(), after].concat(), before.len(), encoding))
    }
}

fn runs<const N: usize>(special: &[Vec<u32>; N], is_framed: bool) -> [&[u32]; N] {
    special.each_ref().map(|run| if is_framed { run.as_slice() } else { &[] })
}
