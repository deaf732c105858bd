//! The fields that OpenAI's routes share.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Deserialize;
use utoipa::ToSchema;

use super::extensions::VllmControls;
use crate::adapters::AdapterChoice;
use crate::http::fields::adapter::AdapterFields;
use crate::http::fields::controls::{
    SamplingControls, check_entries, checked_stops, count, non_empty, short, within,
};
use crate::http::fields::response_format::ConstraintFields;
use crate::http::server::body::JsonBody;
use crate::http::server::caller::Caller;
use crate::inference::{Input, Job, OutputRules};
use crate::text::Conversation;
use crate::types::error::{Result, invalid};
use crate::types::options::{Limits, LogprobsMode, OpenAiOptions};
use crate::types::proto::Sampling;

const MAX_CHOICES: i64 = 128;
const MAX_LISTED_TOKENS: usize = 1024;
/// vLLM's default for a completion.
pub const COMPLETION_TOKENS: usize = 16;

/// What the server adds to a request.
pub struct Settings {
    pub base_model: String,
    pub limits: Limits,
    pub openai: OpenAiOptions,
}

impl Settings {
    /// How many of the likeliest tokens a request may ask for.
    pub fn logprob_counts(&self) -> RangeInclusive<i64> {
        0..=self.openai.max_logprobs.into()
    }

    pub fn reports_raw_logprobs(&self) -> bool {
        self.openai.logprobs_mode == LogprobsMode::RawLogprobs
    }
}

#[derive(Deserialize, ToSchema)]
pub struct SharedFields {
    /// An adapter's id, name or path. The base model's id, or an empty string, names none.
    model: Option<String>,
    #[serde(flatten)]
    adapter: AdapterFields,
    #[serde(flatten)]
    pub controls: SamplingControls,
    #[serde(flatten)]
    vllm: VllmControls,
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
pub struct StreamOptions {
    /// Ends the stream with a chunk that has the usage and no choices.
    include_usage: Option<bool>,
    /// With `include_usage`, every chunk has the usage so far.
    continuous_usage_stats: Option<bool>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Whole,
    Stream { usage_chunk: bool, continuous_usage: bool },
}

impl SharedFields {
    /// serde forgets the path of a flattened field, so those are first read on their own.
    pub fn check(body: &JsonBody) -> Result<()> {
        body.parse::<AdapterFields>()?;
        body.parse::<SamplingControls>()?;
        body.parse::<VllmControls>()?;
        body.parse::<ConstraintFields>()?;
        body.parse::<Self>().map(drop)
    }

    pub fn choice_count(&self) -> Result<usize> {
        Ok(count("n", self.n, 1..=MAX_CHOICES)?.unwrap_or(1))
    }

    pub fn delivery(&self) -> Delivery {
        let options = self.stream_options.as_ref().filter(|options| options.include_usage == Some(true));
        let continuous_usage = options.is_some_and(|options| options.continuous_usage_stats == Some(true));
        match self.stream {
            Some(true) => Delivery::Stream { usage_chunk: options.is_some(), continuous_usage },
            _ => Delivery::Whole,
        }
    }

    /// For the APIs whose reply has one output.
    pub fn into_chat_job(self, settings: &Settings, caller: Caller, chat: Conversation) -> Result<Job> {
        count("n", self.n, 1..=1)?;
        Ok(Job {
            inputs: vec![Input::Chat(chat.into())],
            copies: 1,
            ..self.into_job(settings, caller, true)?
        })
    }

    /// Leaves the inputs and any stated length to the caller.
    pub fn into_job(mut self, settings: &Settings, caller: Caller, do_sample: bool) -> Result<Job> {
        let (limits, defaults) = (&settings.limits, settings.openai.sampling_defaults.unwrap_or_default());
        self.controls.fill_in(defaults);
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
        let mut job = Job {
            caller: caller.identity,
            cache_salt: short("cache_salt", self.cache_salt)?.unwrap_or_default(),
            adapter: choose_adapter(&settings.base_model, self.model, self.adapter, caller.bearer_token)?,
            max_new_tokens: defaults.max_new_tokens.map(usize::from),
            fits_max_new_tokens: true,
            add_special_tokens: self.add_special_tokens,
            output: OutputRules {
                stops: checked_stops(stops, limits.max_stop_sequences)?,
                stop_token_ids,
                include_stop_sequence: self.include_stop_str_in_output == Some(true),
                ..OutputRules::default()
            },
            sampling: Sampling {
                openai_penalties: true,
                min_tokens: count("min_tokens", self.min_tokens, 0..=i64::from(u32::MAX))?.unwrap_or(0)
                    as u32,
                logit_bias: read_biases(self.logit_bias.unwrap_or_default())?.into_iter().collect(),
                ..self.controls.to_sampling(do_sample || self.do_sample == Some(true), seed)?
            },
            ignore_eos: self.ignore_eos == Some(true) || self.ignore_eos_token == Some(true),
            constraint: self.constraint.into_constraint()?,
            ..Job::default()
        };
        self.vllm.apply(&mut job, limits)?;
        Ok(job)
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
pub fn choose_adapter(
    base_model: &str,
    model: Option<String>,
    fields: AdapterFields,
    api_key: Option<String>,
) -> Result<AdapterChoice> {
    let mut choice = fields.into_choice(api_key)?;
    let model = short("model", model)?.filter(|model| model != base_model);
    if choice.id.as_ref().is_none_or(String::is_empty) {
        (choice.id, choice.may_be_path) = (model, true);
    }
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
