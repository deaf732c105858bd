//! What a reply with choices tells of its tokens, and whether those choices are beams.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::request::Settings;
use crate::http::fields::controls::{check_entries, count, within};
use crate::inference::{Job, Output};
use crate::scheduler::TokenLogprobs;
use crate::text::Vocabulary;
use crate::types::error::{Result, invalid};
use crate::types::proto::Sampling;

const MAX_LOGPROB_TOKENS: usize = 128;
const MAX_BEAMS: i64 = 16;

#[derive(Deserialize, ToSchema)]
pub struct ReportingFields {
    /// Adds the ids of the prompt and of the output.
    return_token_ids: Option<bool>,
    /// Logprobs name each token as `token_id:ID`.
    return_tokens_as_token_ids: Option<bool>,
    /// Scores the prompt's tokens, each with this many of the likeliest.
    #[schema(minimum = 0)]
    prompt_logprobs: Option<i64>,
    /// Logprobs list these tokens in place of the likeliest.
    logprob_token_ids: Option<Vec<u32>>,
    /// The choices are the best `n` of a beam search of that width.
    use_beam_search: Option<bool>,
    /// A beam's logprob is divided by its length, with the prompt's, to this power.
    length_penalty: Option<f64>,
}

#[derive(Clone, Copy)]
pub struct Reporting {
    /// How many further tokens each position lists, if logprobs are wanted.
    pub logprobs: Option<usize>,
    pub token_ids: bool,
    tokens_as_ids: bool,
    prompt_logprobs: Option<usize>,
}

#[derive(Default, Serialize, ToSchema)]
pub struct PromptReport {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    /// For each token but the first, by id: itself, and then the likeliest others.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<serde_json::Value>>)]
    prompt_logprobs: Option<Vec<Option<IndexMap<u32, RankedToken>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_text: Option<String>,
}

#[derive(Serialize)]
struct RankedToken {
    logprob: f32,
    rank: Option<u32>,
    decoded_token: String,
}

impl ReportingFields {
    pub fn apply(self, job: &mut Job, mut logprobs: Option<usize>, settings: &Settings) -> Result<Reporting> {
        let prompt_logprobs = count("prompt_logprobs", self.prompt_logprobs, settings.logprob_counts())?;
        job.prompt_logprobs |= prompt_logprobs.is_some();
        job.sampling.top_logprobs = logprobs.max(prompt_logprobs).unwrap_or(0) as u32;
        if let Some(tokens) = self.logprob_token_ids.filter(|tokens| !tokens.is_empty()) {
            check_entries("logprob_token_ids", tokens.len(), MAX_LOGPROB_TOKENS)?;
            logprobs.replace(tokens.len()).ok_or_else(|| invalid("logprob_token_ids", "needs `logprobs`"))?;
            job.sampling.logprob_tokens = tokens;
        }
        // The raw ones cost a copy of the logits. Choices are ranked by them too.
        job.sampling.raw_logprobs = settings.reports_raw_logprobs() && (logprobs.is_some() || job.copies > 1);
        let length_penalty = within("length_penalty", self.length_penalty, -10.0..=10.0)?.unwrap_or(1.0);
        if self.use_beam_search == Some(true) {
            search_beams(job, length_penalty)?;
        } else if length_penalty != 1.0 {
            return Err(invalid("length_penalty", "needs `use_beam_search`"));
        }
        let [token_ids, tokens_as_ids] =
            [self.return_token_ids, self.return_tokens_as_token_ids].map(|it| it == Some(true));
        Ok(Reporting { logprobs, token_ids, tokens_as_ids, prompt_logprobs })
    }
}

fn search_beams(job: &mut Job, length_penalty: f64) -> Result<()> {
    within("n", Some(job.copies as i64), 1..=MAX_BEAMS)?;
    let sampling = std::mem::take(&mut job.sampling);
    // To the shards a beam is a prompt, so they cannot tell where its output begins.
    let rivals = [
        ("frequency_penalty", sampling.frequency_penalty != 0.0),
        ("presence_penalty", sampling.presence_penalty != 0.0),
        ("min_tokens", sampling.min_tokens > 0),
        ("bad_words", !job.bad_words.is_empty()),
        ("thinking_token_budget", job.thinking_budget.is_some()),
        ("logprob_token_ids", !sampling.logprob_tokens.is_empty()),
        ("prompt_logprobs", job.prompt_logprobs),
    ];
    if let Some((name, _)) = rivals.into_iter().find(|(_, is_set)| *is_set) {
        return Err(invalid(name, "must be left out with `use_beam_search`"));
    }
    let Sampling { logit_bias, allowed_tokens, repetition_penalty, top_logprobs, .. } = sampling;
    job.sampling =
        Sampling { logit_bias, allowed_tokens, repetition_penalty, top_logprobs, ..Sampling::default() };
    job.beam_length_penalty = Some(length_penalty);
    Ok(())
}

impl Reporting {
    pub fn prompt(self, output: &Output, vocabulary: &Vocabulary) -> PromptReport {
        let position = |token: &TokenLogprobs, count| {
            let entry = |id, logprob, rank| {
                (id, RankedToken { logprob, rank, decoded_token: vocabulary.text(id).into() })
            };
            let likeliest = (1..).zip(&token.top_logprobs).take(count);
            let likeliest = likeliest.map(|(rank, &(id, logprob))| entry(id, logprob, Some(rank)));
            Some(std::iter::once(entry(token.id, token.logprob, token.rank)).chain(likeliest).collect())
        };
        let positions = |count| output.prompt_logprobs.iter().map(move |token| position(token, count));
        PromptReport {
            prompt_token_ids: self.token_ids.then(|| output.prompt.tokens.clone()),
            prompt_logprobs: self
                .prompt_logprobs
                .map(|count| std::iter::once(None).chain(positions(count)).collect()),
            prompt_text: None,
        }
    }

    /// The token's name in logprobs, if that is not its text.
    pub fn id_name(self, token: u32) -> Option<String> {
        self.tokens_as_ids.then(|| format!("token_id:{token}"))
    }
}
