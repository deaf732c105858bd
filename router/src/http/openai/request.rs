//! The fields that OpenAI's routes share.

use std::collections::BTreeMap;

use serde::Deserialize;
use utoipa::ToSchema;

use crate::adapters::AdapterChoice;
use crate::http::fields::adapter::AdapterFields;
use crate::http::fields::controls::{
    SamplingControls, check_entries, checked_stops, count, non_empty, short, within,
};
use crate::http::fields::response_format::ConstraintFields;
use crate::http::server::body::JsonBody;
use crate::http::server::caller::Caller;
use crate::inference::{Input, Job};
use crate::types::error::{Result, invalid};
use crate::types::options::Limits;
use crate::types::proto::Sampling;

const MAX_CHOICES: i64 = 128;
const MAX_LISTED_TOKENS: usize = 1024;
pub const MAX_TOP_LOGPROBS: i64 = 20;

#[derive(Deserialize, ToSchema)]
pub struct SharedFields {
    /// An adapter's id. The base model's id, or an empty string, names none.
    model: String,
    #[serde(flatten)]
    adapter: AdapterFields,
    #[serde(flatten)]
    pub controls: SamplingControls,
    /// The default is all that `max_total_tokens` leaves.
    #[schema(example = 20)]
    pub max_tokens: Option<i64>,
    #[schema(minimum = 1, maximum = 128)]
    n: Option<i64>,
    /// With -1, a random one.
    seed: Option<Seed>,
    /// False is greedy, whatever else is set.
    do_sample: Option<bool>,
    /// The output ends before the first of these to appear.
    stop: Option<Stop>,
    /// They end the output as the model's end tokens do.
    stop_token_ids: Option<Vec<u32>>,
    /// Keeps the stop sequence or the stop token in the text.
    include_stop_str_in_output: Option<bool>,
    /// Nothing but the limit ends the output before it has this many tokens.
    #[schema(minimum = 0)]
    min_tokens: Option<i64>,
    /// Keeps this many of the prompt's last tokens. With -1, as many as a prompt may have.
    truncate_prompt_tokens: Option<i64>,
    /// Whether the tokenizer adds its own, such as BOS. The default is true for a prompt, and false for a chat.
    add_special_tokens: Option<bool>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// From a token's id to a number from -100 to 100, which is added to its logit.
    logit_bias: Option<BTreeMap<String, f64>>,
    #[serde(flatten)]
    constraint: ConstraintFields,
    ignore_eos: Option<bool>,
    ignore_eos_token: Option<bool>,
    /// Only requests with the same salt share the prefix cache.
    cache_salt: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    /// Ends the stream with a chunk that has the usage and no choices.
    include_usage: Option<bool>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Whole,
    Stream { usage_chunk: bool },
}

impl SharedFields {
    /// serde forgets the path of a flattened field, so those are first read on their own.
    pub fn check(body: &JsonBody) -> Result<()> {
        body.parse::<AdapterFields>()?;
        body.parse::<SamplingControls>()?;
        body.parse::<ConstraintFields>()?;
        body.parse::<Self>().map(drop)
    }

    pub fn choice_count(&self) -> Result<usize> {
        Ok(count("n", self.n, 1..=MAX_CHOICES)?.unwrap_or(1))
    }

    pub fn delivery(&self) -> Delivery {
        let usage_chunk =
            self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true));
        if self.stream == Some(true) { Delivery::Stream { usage_chunk } } else { Delivery::Whole }
    }

    /// Leaves the inputs and the lengths to the caller.
    pub fn into_job(
        mut self,
        base_model: &str,
        limits: &Limits,
        caller: Caller,
        do_sample: bool,
        top_logprobs: usize,
    ) -> Result<Job> {
        // vLLM's, SGLang's and llama.cpp's ways to say "off".
        self.controls.top_k.take_if(|top_k| matches!(top_k, -1 | 0));
        self.controls.typical_p.take_if(|typical_p| *typical_p == 1.0);
        self.seed.take_if(|seed| matches!(seed, Seed::Signed(-1)));
        if self.do_sample == Some(false) {
            self.controls.temperature = Some(0.0);
        }
        // OpenAI takes a `top_p` of zero, which leaves one token.
        if self.controls.top_p.take_if(|top_p| *top_p == 0.0).is_some() {
            self.controls.top_k = Some(1);
        }
        let seed = self.seed.map(|seed| match seed {
            Seed::Unsigned(seed) => seed,
            Seed::Signed(seed) => seed.cast_unsigned(),
        });
        let stops = self.stop.map_or(Vec::new(), |stop| match stop {
            Stop::One(stop) => vec![stop],
            Stop::Several(stops) => stops,
        });
        let stop_token_ids = self.stop_token_ids.unwrap_or_default();
        if !stop_token_ids.is_empty() {
            check_entries("stop_token_ids", stop_token_ids.len(), MAX_LISTED_TOKENS)?;
        }
        let longest = limits.max_input_length as i64;
        let truncate = self.truncate_prompt_tokens.map(|kept| if kept == -1 { longest } else { kept });
        Ok(Job {
            caller: caller.identity,
            cache_salt: short("cache_salt", self.cache_salt)?.unwrap_or_default(),
            adapter: choose_adapter(base_model, self.model, self.adapter, caller.bearer_token)?,
            truncate: count("truncate_prompt_tokens", truncate, 1..=longest)?,
            add_special_tokens: self.add_special_tokens,
            stop_token_ids,
            include_stop_sequence: self.include_stop_str_in_output == Some(true),
            sampling: Sampling {
                openai_penalties: true,
                raw_logprobs: true,
                min_tokens: count("min_tokens", self.min_tokens, 0..=i64::from(u32::MAX))?.unwrap_or(0)
                    as u32,
                top_logprobs: top_logprobs as u32,
                logit_bias: read_biases(self.logit_bias.unwrap_or_default())?.into_iter().collect(),
                ..self.controls.to_sampling(do_sample || self.do_sample == Some(true), seed)?
            },
            stops: checked_stops(stops, limits.max_stop_sequences)?,
            ignore_eos: self.ignore_eos == Some(true) || self.ignore_eos_token == Some(true),
            constraint: self.constraint.into_constraint()?,
            ..Job::default()
        })
    }
}

fn read_biases(biases: BTreeMap<String, f64>) -> Result<Vec<(u32, f32)>> {
    if !biases.is_empty() {
        check_entries("logit_bias", biases.len(), MAX_LISTED_TOKENS)?;
    }
    let read = |(token, bias): (String, f64)| {
        within("logit_bias", Some(bias), -100.0..=100.0)?;
        Ok((
            token.parse().map_err(|_| invalid("logit_bias", "must have token ids as its keys"))?,
            bias as f32,
        ))
    };
    biases.into_iter().map(read).collect()
}

/// An explicit `adapter_id` or merge wins over `model`.
fn choose_adapter(
    base_model: &str,
    model: String,
    fields: AdapterFields,
    api_key: Option<String>,
) -> Result<AdapterChoice> {
    let mut choice = fields.into_choice(api_key)?;
    let model = short("model", Some(model))?.filter(|model| model != base_model);
    choice.id = choice.id.filter(|id| !id.is_empty()).or(model);
    Ok(choice)
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
pub enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

impl Prompts {
    pub fn into_inputs(self, field: &str, most: usize) -> Result<Vec<Input>> {
        let text = |text| non_empty(field, text).map(Input::Text);
        let inputs = match self {
            Self::Text(one) => vec![text(one)?],
            Self::Texts(texts) => texts.into_iter().map(text).collect::<Result<_>>()?,
            Self::Tokens(tokens) => vec![Input::Tokens(tokens)],
            Self::TokenLists(lists) => lists.into_iter().map(Input::Tokens).collect(),
        };
        check_entries(field, inputs.len(), most)?;
        Ok(inputs)
    }
}
