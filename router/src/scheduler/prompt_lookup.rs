//! Prompt lookup: where a sequence's last tokens have occurred before, what followed them then is a
//! guess at what follows now.

use std::collections::HashMap;

/// The tokens by which an earlier occurrence is found. A match no longer than this is too often chance.
const KEY_TOKENS: usize = 3;
/// How far back a newly found match is measured.
const LONGEST_MEASURED: usize = 64;

#[derive(Default)]
pub struct PromptLookup {
    /// For each run of tokens, the position after its last occurrence.
    ends: HashMap<[u32; KEY_TOKENS], usize>,
    /// The sequence's length when it was last followed.
    seen: usize,
    /// The `matched` tokens before `source` equal the sequence's last.
    source: usize,
    matched: usize,
}

impl PromptLookup {
    /// Takes in the tokens that are new since the last call.
    pub fn follow(&mut self, tokens: &[u32]) {
        for end in self.seen + 1..=tokens.len() {
            let known = &tokens[..end];
            let earlier = known.last_chunk().and_then(|&key| self.ends.insert(key, end));
            if self.matched > 0 && known[self.source] == known[end - 1] {
                (self.source, self.matched) = (self.source + 1, self.matched + 1);
            } else {
                self.source = earlier.unwrap_or(0);
                let pairs = known[..self.source].iter().rev().zip(known.iter().rev());
                self.matched = pairs.take(LONGEST_MEASURED).take_while(|(then, now)| then == now).count();
            }
        }
        self.seen = tokens.len();
    }

    /// How many tokens are worth drafting. Wrong ones cost time, so a match earns them one by one.
    pub fn confidence(&self) -> usize {
        self.matched.saturating_sub(KEY_TOKENS)
    }

    /// A match that runs into the sequence's end is a repetition, and goes round again.
    pub fn propose(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        tokens[self.source..].iter().copied().cycle().take(count).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(text: &str) -> String {
        let tokens: Vec<u32> = text.bytes().map(u32::from).collect();
        let mut prompt_lookup = PromptLookup::default();
        prompt_lookup.follow(&tokens[..2]);
        prompt_lookup.follow(&tokens);
        prompt_lookup
            .propose(&tokens, prompt_lookup.confidence())
            .iter()
            .map(|&token| token as u8 as char)
            .collect()
    }

    #[test]
    fn a_longer_match_earns_a_longer_draft() {
        let drafts = ["abc", "abcd", "abcdef"].map(|end| draft(&format!("abcdefghijk {end}")));
        assert_eq!(drafts, ["", "e", "ghi"]);
    }

    #[test]
    fn a_copy_is_followed_past_a_later_occurrence_and_picked_up_after_an_edit() {
        assert_eq!(draft("abcdefgh cdeX abcde"), "fg");
        assert_eq!(draft("abcdefghijkl abcdXfghij"), "kl");
    }

    #[test]
    fn a_repetition_goes_on() {
        assert_eq!(draft("abababababa"), "bababa");
    }
}
