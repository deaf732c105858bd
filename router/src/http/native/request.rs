//! The native API's request for text, and its rules.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::http::fields::adapter::AdapterFields;
use crate::http::fields::controls::{SamplingControls, checked_stops, count, non_empty, short};
use crate::http::fields::response_format::{ResponseFormat, only_one};
use crate::http::openai::for_template;
use crate::http::server::body::parse;
use crate::http::server::caller::Caller;
use crate::inference::{FieldNames, Input, Job, OutputRules, Truncation};
use crate::text::{Conversation, ImageList, ONLY_TEXT};
use crate::types::error::{Result, invalid};
use crate::types::options::Limits;
use crate::types::proto::Sampling;

const MAX_ALTERNATIVES: i64 = 128;

#[derive(Deserialize, ToSchema)]
pub struct GenerateRequest {
    /// For a model that takes images, `![](URL)` is one. The URL has the scheme http, https or data.
    #[schema(example = "The capital of France is", min_length = 1)]
    pub inputs: String,
    pub parameters: Option<Parameters>,
    /// Read by `/` and `/invocations` only.
    pub stream: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
pub struct Parameters {
    #[serde(flatten)]
    pub adapter: AdapterFields,
    #[serde(flatten)]
    controls: SamplingControls,
    /// The default is all that `max_total_tokens` leaves.
    #[schema(minimum = 1, example = 20)]
    max_new_tokens: Option<i64>,
    do_sample: Option<bool>,
    seed: Option<u64>,
    /// Samples this many sequences, and returns the one with the highest mean log-probability.
    #[schema(minimum = 1)]
    best_of: Option<i64>,
    /// The output ends with the first of these to appear.
    stop: Option<Vec<String>>,
    /// Keeps this many of the prompt's last tokens.
    #[schema(minimum = 1)]
    truncate: Option<i64>,
    ignore_eos_token: Option<bool>,
    watermark: Option<bool>,
    return_full_text: Option<bool>,
    details: Option<bool>,
    /// Adds the prompt's tokens and their log-probabilities to the details. Not for streams.
    decoder_input_details: Option<bool>,
    #[schema(minimum = 1, maximum = 128)]
    return_k_alternatives: Option<i64>,
    /// Reads `inputs` as a user's message, or as a JSON list of messages.
    apply_chat_template: Option<bool>,
    response_format: Option<ResponseFormat>,
    /// huggingface_hub's name for `response_format`.
    grammar: Option<ResponseFormat>,
    /// Only requests with the same salt share the prefix cache.
    cache_salt: Option<String>,
}

/// What the caller wants to see of the result.
pub struct ReplyOptions {
    /// Goes before the generated text.
    pub prefix: String,
    pub details: bool,
    pub prefill: bool,
    pub top_logprobs: bool,
}

impl Parameters {
    pub fn reply_options(&self, inputs: &str) -> ReplyOptions {
        let prefill = self.decoder_input_details == Some(true);
        ReplyOptions {
            prefix: if self.return_full_text == Some(true) { inputs.into() } else { String::new() },
            details: prefill || self.details == Some(true),
            prefill,
            top_logprobs: self.return_k_alternatives.is_some(),
        }
    }

    /// Leaves the adapter to the caller.
    pub fn into_job(
        self,
        inputs: String,
        stream: bool,
        limits: &Limits,
        takes_images: bool,
        caller: &Caller,
    ) -> Result<Job> {
        let inputs = non_empty("inputs", inputs)?;
        if !takes_images && inputs.contains("![](data:image/") {
            return Err(invalid("inputs", format!("has an image, but {ONLY_TEXT}")));
        }
        let prompt_logprobs = self.decoder_input_details == Some(true);
        if stream && prompt_logprobs {
            return Err(invalid("decoder_input_details", "must be false in a stream"));
        }
        let copies = self.checked_best_of(stream, limits)?;
        let top_logprobs = count("return_k_alternatives", self.return_k_alternatives, 1..=MAX_ALTERNATIVES)?;
        let formats = [("response_format", self.response_format), ("grammar", self.grammar)];
        Ok(Job {
            inputs: vec![if self.apply_chat_template == Some(true) {
                as_chat(inputs, takes_images)?
            } else {
                Input::Text(inputs)
            }],
            copies,
            sampling: Sampling {
                watermark: self.watermark == Some(true),
                top_logprobs: top_logprobs.unwrap_or(0) as u32,
                ..self.controls.to_sampling(self.do_sample == Some(true) || copies > 1, self.seed)?
            },
            max_new_tokens: count("max_new_tokens", self.max_new_tokens, 1..)?,
            truncate: count("truncate", self.truncate, 1..=limits.max_input_length as i64)?
                .map(Truncation::Last),
            output: OutputRules {
                stops: checked_stops(self.stop.unwrap_or_default(), limits.max_stop_sequences)?,
                include_stop_sequence: true,
                ..OutputRules::default()
            },
            ignore_eos: self.ignore_eos_token == Some(true),
            prompt_logprobs,
            constraint: only_one(
                formats.into_iter().filter_map(|(field, it)| Some(it?.into_constraint(field))),
            )?,
            caller: caller.identity.clone(),
            cache_salt: short("cache_salt", self.cache_salt)?.unwrap_or_default(),
            fields: FieldNames { input: "inputs", max_new_tokens: "max_new_tokens" },
            ..Job::default()
        })
    }

    fn checked_best_of(&self, stream: bool, limits: &Limits) -> Result<usize> {
        let best_of = count("best_of", self.best_of, 1..=limits.max_best_of as i64)?.unwrap_or(1);
        let complaint = match best_of {
            1 => return Ok(1),
            _ if stream => "must be 1 in a stream",
            _ if self.seed.is_some() => "must be 1 when `seed` is set",
            _ if self.do_sample == Some(true) || self.controls.mention_sampling() => return Ok(best_of),
            _ => "must be 1 unless `do_sample`, `temperature`, `top_k`, `top_p` or `typical_p` is set",
        };
        Err(invalid("best_of", complaint))
    }
}

fn as_chat(inputs: String, takes_images: bool) -> Result<Input> {
    let listed = serde_json::from_str::<Vec<Value>>(&inputs).ok();
    let mut messages = listed
        .filter(|messages| !messages.is_empty() && messages.iter().all(|message| message["role"].is_string()))
        .unwrap_or_else(|| vec![json!({"role": "user", "content": inputs})]);
    let mut images = ImageList::default();
    if takes_images {
        // A template would write a placeholder for an image part, and its URL would be lost.
        if messages.iter().any(|message| message["content"].is_array()) {
            messages = for_template(parse(&messages.into())?, &mut images)?;
        }
        for message in &mut messages {
            if let Some(Value::String(text)) = message.get_mut("content") {
                *text = images.add_from_markdown("inputs", text)?;
            }
        }
    }
    Ok(Input::Chat(Box::new(Conversation { messages, images, ..Conversation::default() })))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::http::mutations::{LIMITS, body, mutated, seeded};

    fn valid() -> Value {
        json!({"inputs": "Hello", "stream": false, "parameters": {
            "adapter_id": null, "adapter_source": "hub", "api_token": "t", "max_new_tokens": 5, "best_of": 2,
            "merged_adapters": {"ids": ["a", "b"], "weights": [1, 2], "merge_strategy": "ties", "density": 0.5},
            "temperature": 0.5, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "typical_p": 0.5, "seed": null,
            "repetition_penalty": 1.1, "frequency_penalty": 1, "stop": ["x"], "truncate": 3,
            "return_k_alternatives": 2, "apply_chat_template": true, "cache_salt": "s",
            "response_format": {"type": "json_object", "schema": {"type": "object"}, "regex": "a"},
        }})
    }

    fn read(json: Value) -> Result<Job> {
        let request: GenerateRequest = body(json).parse()?;
        let mut parameters = request.parameters.unwrap_or_default();
        std::mem::take(&mut parameters.adapter).into_choice(None)?;
        parameters.into_job(request.inputs, request.stream == Some(true), &LIMITS, true, &Caller::default())
    }

    #[test]
    fn the_body_to_be_mutated_is_valid() {
        assert_eq!(read(valid()).unwrap().copies, 2);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn any_body_is_refused_or_within_the_limits(json in mutated(valid())) {
            if let Some(Ok(Job { copies, output, sampling, truncate, max_new_tokens, .. })) = json.map(read) {
                prop_assert!((1..=LIMITS.max_best_of).contains(&copies));
                prop_assert!(output.stops.iter().all(|stop| !stop.is_empty()));
                prop_assert!(truncate != Some(Truncation::Last(0)) && max_new_tokens != Some(0));
                prop_assert!(!sampling.do_sample || sampling.temperature.is_normal());
                prop_assert!(sampling.repetition_penalty.is_finite() && sampling.top_p <= 1.0);
            }
        }
    }
}
