//! Texts with more tokens than are wanted, at a cost that follows the tokens wanted and not the text.

use tokenizers::{Encoding, PostProcessor, TruncationDirection};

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
        let (mut rest, mut fewest) = (text, 0);
        while !rest.is_empty() && fewest <= most {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            fewest += self.encode(piece, false)?.len().saturating_sub(MARGIN);
            rest = after;
        }
        Ok(fewest > most)
    }

    /// At most `most` tokens, cut as the tokenizers library does it: the special ones all stay.
    pub fn encode_truncated(&self, text: &str, most: usize, cut_left: bool) -> Result<Vec<u32>> {
        let tokenizer = &self.lexicon.tokenizer;
        let mut encoding = Encoding::default();
        for bytes in windows(text, most).chain([text.len()]) {
            let part = match cut_left {
                true => tail(text, bytes)?,
                false => &text[..text.floor_char_boundary(bytes)],
            };
            encoding = tokenizer.encode_fast(part, false).map_err(tokenizer_failure)?;
            if encoding.len() > most + MARGIN {
                break;
            }
        }
        let special = tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(false));
        let side = if cut_left { TruncationDirection::Left } else { TruncationDirection::Right };
        encoding.truncate(most.saturating_sub(special), 0, side);
        encoding.take_overflowing();
        Ok(tokenizer.post_process(encoding, None, true).map_err(tokenizer_failure)?.get_ids().to_vec())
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
