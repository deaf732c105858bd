//! Texts with more tokens than are wanted, at a cost that follows the tokens wanted and not the text.

use super::{TextModel, tokenizer_failure};
use crate::types::error::{ErrorKind, Result};

/// How many tokens beside a cut may differ from those of the whole text. WordPiece reads up to 100
/// letters as pieces, and a longer word as one unknown token.
const MARGIN: usize = 128;
/// More than ordinary text has, so that a prompt within its limit is tokenized only once.
const BYTES_PER_TOKEN: usize = 8;
const PIECE_BYTES: usize = 32 << 10;
const MAX_WORD_BYTES: usize = 128 << 10;

/// The sizes of ever larger parts of `text`, short of the whole.
fn windows(text: &str, tokens: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some((tokens + MARGIN) * BYTES_PER_TOKEN), |bytes| Some(bytes * 2))
        .take_while(|&bytes| bytes < text.len())
}

fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let piece;
        (piece, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
        Some(piece).filter(|piece| !piece.is_empty())
    })
}

/// At least the text's last `bytes`, from the start of a word: how a number is split, say, depends on that.
fn tail(text: &str, bytes: usize) -> Result<&str> {
    let cut = text.floor_char_boundary(text.len() - bytes);
    let kind = |letter: char| (letter.is_alphabetic(), letter.is_numeric(), letter.is_whitespace());
    let at_cut = text[cut..].chars().next().map(kind);
    let start = text[..cut].trim_end_matches(|letter| Some(kind(letter)) == at_cut).len();
    if cut - start > MAX_WORD_BYTES {
        let cause =
            format!("the input cannot be truncated inside a word of over {MAX_WORD_BYTES} bytes. Shorten it");
        return Err(ErrorKind::Validation.because(cause));
    }
    Ok(&text[start..])
}

impl TextModel {
    /// Counts piece by piece and stops early, since a token takes some 300 bytes while it is being made.
    pub fn surely_exceeds(&self, text: &str, most: usize) -> Result<bool> {
        if text.len() <= most.max(PIECE_BYTES) {
            return Ok(false);
        }
        let mut fewest = 0;
        for piece in pieces(text) {
            fewest += self.encode(piece, false)?.len().saturating_sub(MARGIN);
            if fewest > most {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Without special tokens: all of the text's, or well over `most` from its start or its end.
    pub(super) fn encode_part(&self, text: &str, most: usize, from_end: bool) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for bytes in windows(text, most).chain([text.len()]) {
            let part = if from_end { tail(text, bytes)? } else { &text[..text.floor_char_boundary(bytes)] };
            tokens = self.encode(part, false)?;
            if tokens.len() > most + MARGIN {
                break;
            }
        }
        Ok(tokens)
    }

    /// The start of the text that its first `most` tokens spell.
    pub(super) fn first_tokens_of<'a>(&self, text: &'a str, most: usize) -> Result<&'a str> {
        for bytes in windows(text, most).chain([text.len()]) {
            let part = &text[..text.floor_char_boundary(bytes)];
            let encoding = self.lexicon.tokenizer.encode(part, false).map_err(tokenizer_failure)?;
            if encoding.len() > most + if bytes < text.len() { MARGIN } else { 0 } {
                return Ok(&text[..text.floor_char_boundary(encoding.get_offsets()[most.max(1) - 1].1)]);
            }
        }
        Ok(text)
    }

    /// Piece by piece, so for a very long text it may be off by a token at each cut.
    pub(super) fn count_tokens(&self, text: &str) -> Result<usize> {
        pieces(text).map(|piece| Ok(self.encode(piece, false)?.len())).sum()
    }

    /// The text's first `kept` tokens.
    pub fn encode_head(&self, text: &str, add_special_tokens: bool, kept: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for bytes in windows(text, kept).chain([text.len()]) {
            tokens = self.encode(&text[..text.floor_char_boundary(bytes)], add_special_tokens)?;
            if tokens.len() > kept + MARGIN {
                break;
            }
        }
        tokens.truncate(kept);
        Ok(tokens)
    }

    /// The text's last `kept` tokens.
    pub fn encode_tail(&self, text: &str, add_special_tokens: bool, kept: usize) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        for bytes in windows(text, kept).chain([text.len()]) {
            tokens = self.encode(tail(text, bytes)?, add_special_tokens)?;
            if tokens.len() > kept + MARGIN {
                break;
            }
        }
        Ok(tokens.split_off(tokens.len().saturating_sub(kept)))
    }
}
