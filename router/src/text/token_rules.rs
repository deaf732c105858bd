//! Sampling controls that callers give as text, in the tokens that the shards compare.

use super::reply::{Word, markers, spell};
use super::{ReplyRules, TextModel};
use crate::types::error::{Result, invalid};
use crate::types::proto::{ThinkingBudget, TokenList};

impl TextModel {
    /// As vLLM reads them: each word also after a space, unless that takes more tokens.
    pub fn bad_words(&self, words: &[String]) -> Result<Vec<TokenList>> {
        let mut lists = Vec::new();
        for word in words.iter().map(|word| word.trim_start()) {
            let (bare, spaced) = (self.encode(word, false)?, self.encode(&format!(" {word}"), false)?);
            if bare.is_empty() {
                return Err(invalid("bad_words", "must have no word that is empty"));
            }
            let is_other = spaced.len() == bare.len() && spaced[0] != bare[0];
            lists.extend(
                std::iter::once(bare).chain(is_other.then_some(spaced)).map(|tokens| TokenList { tokens }),
            );
        }
        Ok(lists)
    }

    /// `None` if the reply will have no reasoning.
    pub fn thinking_budget(
        &self,
        field: &str,
        tokens: u32,
        rules: &ReplyRules,
    ) -> Result<Option<ThinkingBudget>> {
        let Some((open, close)) = rules.reasoning_markers() else { return Ok(None) };
        let encode = |words: &[Word]| {
            // A marker of several tokens may be split in another way where the model writes it.
            if let Some(marker) = markers(words).first()
                && self.encode(marker, false)?.len() > 1
            {
                return Err(invalid(
                    field,
                    format!("cannot be enforced, since {marker} is no token here. Leave it out"),
                ));
            }
            self.encode(&spell(words), false)
        };
        Ok(Some(ThinkingBudget { tokens, open: encode(open)?, close: encode(close)? }))
    }
}
