//! Turns tokens' bytes into text as they arrive, in constant time for each.

#[derive(Default)]
pub struct Detokenizer {
    /// The first bytes of a character that the next token may complete.
    unfinished: Vec<u8>,
}

impl Detokenizer {
    /// The characters that these bytes complete. Bytes that can never be one become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.unfinished.extend(bytes);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let complete = self.unfinished.len() - if may_continue { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.unfinished[..complete]).into_owned();
        self.unfinished.drain(..complete);
        text
    }

    /// What is left if the output ends in the middle of a character.
    pub fn finish(&mut self) -> &'static str {
        if std::mem::take(&mut self.unfinished).is_empty() { "" } else { "\u{fffd}" }
    }
}
