//! vLLM's further controls of a prompt and its output.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::http::fields::controls::{check_entries, count};
use crate::inference::{Job, RepetitionLimit, Truncation};
use crate::types::error::{Result, invalid};
use crate::types::options::Limits;

const MAX_ALLOWED_TOKENS: usize = 1 << 14;
const MAX_BAD_WORDS: usize = 128;
const MAX_BAD_WORD_BYTES: usize = 256;
const MAX_PATTERN_TOKENS: i64 = 1024;

#[derive(Deserialize, ToSchema)]
pub struct VllmControls {
    /// Keeps this many of the prompt's tokens. With -1, as many as a prompt may have.
    truncate_prompt_tokens: Option<i64>,
    /// Where tokens are cut off. The default is `left`.
    truncation_side: Option<CutSide>,
    /// No other token is generated.
    allowed_token_ids: Option<Vec<u32>>,
    /// The tokens of these never come in a row.
    bad_words: Option<Vec<String>>,
    /// False leaves special tokens in the text.
    skip_special_tokens: Option<bool>,
    /// Reasoning is made to end after this many tokens. With -1, it is not.
    thinking_token_budget: Option<i64>,
    repetition_detection: Option<RepetitionDetection>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
enum CutSide {
    Left,
    Right,
}

/// Ends the output once a pattern of tokens has come `min_count` times in a row.
#[derive(Deserialize, ToSchema)]
struct RepetitionDetection {
    min_pattern_size: Option<i64>,
    /// Zero turns it off.
    max_pattern_size: Option<i64>,
    min_count: Option<i64>,
}

impl VllmControls {
    pub fn apply(self, job: &mut Job, limits: &Limits) -> Result<()> {
        let longest = limits.max_input_length as i64;
        let kept = self.truncate_prompt_tokens.map(|kept| if kept == -1 { longest } else { kept });
        let truncation =
            if self.truncation_side == Some(CutSide::Right) { Truncation::First } else { Truncation::Last };
        job.truncate = count("truncate_prompt_tokens", kept, 1..=longest)?.map(truncation);
        if let Some(allowed) = self.allowed_token_ids {
            check_entries("allowed_token_ids", allowed.len(), MAX_ALLOWED_TOKENS)?;
            job.sampling.allowed_tokens = allowed;
        }
        job.bad_words = self.bad_words.unwrap_or_default();
        if job.bad_words.len() > MAX_BAD_WORDS || job.bad_words.iter().any(|it| it.len() > MAX_BAD_WORD_BYTES)
        {
            let complaint = format!("may have {MAX_BAD_WORDS} words of {MAX_BAD_WORD_BYTES} bytes at most");
            return Err(invalid("bad_words", complaint));
        }
        let budget = self.thinking_token_budget.filter(|&tokens| tokens != -1);
        let budget = count("thinking_token_budget", budget, 0..=i64::from(u32::MAX))?;
        job.thinking_budget = budget.map(|tokens| (tokens as u32, "thinking_token_budget"));
        job.output.keeps_special_tokens = self.skip_special_tokens == Some(false);
        job.output.repetition =
            self.repetition_detection.map(RepetitionDetection::limit).transpose()?.flatten();
        Ok(())
    }
}

impl RepetitionDetection {
    fn limit(self) -> Result<Option<RepetitionLimit>> {
        let read = |name, value: Option<i64>, allowed| {
            count(&format!("repetition_detection.{name}"), value.or(Some(0)), allowed)
                .map(Option::unwrap_or_default)
        };
        let max_pattern_size = read("max_pattern_size", self.max_pattern_size, 0..=MAX_PATTERN_TOKENS)?;
        let min_pattern_size = read("min_pattern_size", self.min_pattern_size, 0..=max_pattern_size as i64)?;
        if max_pattern_size == 0 {
            return Ok(None);
        }
        let min_count = read("min_count", self.min_count, 2..=i64::from(u32::MAX))?;
        Ok(Some(RepetitionLimit { min_pattern_size, max_pattern_size, min_count }))
    }
}
