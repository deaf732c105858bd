//! The fields that both APIs have, and their allowed values.

use std::fmt::Display;
use std::ops::{Bound, RangeBounds};

use serde::Deserialize;
use utoipa::ToSchema;

use crate::types::error::{Result, invalid};
use crate::types::options::SamplingDefaults;
use crate::types::proto::Sampling;

const MAX_STOP_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 4096;
/// Below this, dividing logits by a temperature could overflow, and sampling is greedy anyway.
const LOWEST_TEMPERATURE: f64 = 1e-5;

#[derive(Default, Deserialize, ToSchema)]
pub struct SamplingControls {
    /// Zero is greedy, whatever else is set.
    #[schema(minimum = 0)]
    pub temperature: Option<f64>,
    #[schema(minimum = 1)]
    pub top_k: Option<i64>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    pub top_p: Option<f64>,
    /// Drops tokens that are less likely than this share of the likeliest.
    #[schema(minimum = 0, maximum = 1)]
    pub min_p: Option<f64>,
    #[schema(exclusive_minimum = 0, exclusive_maximum = 1)]
    pub typical_p: Option<f64>,
    #[schema(exclusive_minimum = 0)]
    pub repetition_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    pub frequency_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    pub presence_penalty: Option<f64>,
}

impl SamplingControls {
    pub fn fill_in(&mut self, defaults: SamplingDefaults) {
        self.temperature = self.temperature.or(defaults.temperature);
        self.top_k = self.top_k.or(defaults.top_k);
        self.top_p = self.top_p.or(defaults.top_p);
        self.min_p = self.min_p.or(defaults.min_p);
        self.repetition_penalty = self.repetition_penalty.or(defaults.repetition_penalty);
    }

    /// Whether any control is set that only makes sense when sampling.
    pub fn mention_sampling(&self) -> bool {
        self.top_k.is_some()
            || [self.temperature, self.top_p, self.min_p, self.typical_p].iter().any(Option::is_some)
    }

    /// Samples if `do_sample` says so or a control reshapes the distribution, but never at temperature zero.
    pub fn to_sampling(&self, do_sample: bool, seed: Option<u64>) -> Result<Sampling> {
        let above_zero = |end| (Bound::Excluded(0.0), end);
        let temperature = within("temperature", self.temperature, 0.0..)?.unwrap_or(1.0);
        let top_k = count("top_k", self.top_k, 1..)?.map_or(0, |k| k.min(i32::MAX as usize) as u32);
        let top_p = within("top_p", self.top_p, above_zero(Bound::Included(1.0)))?.filter(|&p| p < 1.0);
        let min_p = within("min_p", self.min_p, 0.0..=1.0)?.filter(|&p| p > 0.0);
        let typical_p = within("typical_p", self.typical_p, above_zero(Bound::Excluded(1.0)))?;
        let repetition = within("repetition_penalty", self.repetition_penalty, above_zero(Bound::Unbounded))?;

        // The shard reads zero as "off", so a tiny value must not round to it.
        let narrow = |value: Option<f64>| value.map_or(0.0, |value| (value as f32).clamp(1e-30, 1e30));
        let sampling = Sampling {
            repetition_penalty: narrow(repetition.filter(|&penalty| penalty != 1.0)),
            frequency_penalty: within("frequency_penalty", self.frequency_penalty, -2.0..=2.0)?.unwrap_or(0.0)
                as f32,
            presence_penalty: within("presence_penalty", self.presence_penalty, -2.0..=2.0)?.unwrap_or(0.0)
                as f32,
            ..Sampling::default()
        };
        let reshapes = temperature != 1.0 || top_k > 0 || top_p.or(min_p).or(typical_p).is_some();
        if temperature < LOWEST_TEMPERATURE || !(do_sample || reshapes) {
            return Ok(sampling);
        }
        Ok(Sampling {
            do_sample: true,
            // 53 bits, so that the seed in a reply survives JavaScript.
            seed: seed.unwrap_or_else(|| rand::random::<u64>() >> 11),
            temperature: narrow(Some(temperature)),
            top_k,
            top_p: narrow(top_p),
            min_p: narrow(min_p),
            typical_p: narrow(typical_p),
            ..sampling
        })
    }
}

pub fn within<T: PartialOrd + Display>(
    field: &str,
    value: Option<T>,
    allowed: impl RangeBounds<T>,
) -> Result<Option<T>> {
    let Some(wrong) = value.as_ref().filter(|value| !allowed.contains(*value)) else { return Ok(value) };
    let describe = |bound: Bound<&T>, inclusive: &str, exclusive: &str| match bound {
        Bound::Included(limit) => Some(format!("{inclusive} {limit}")),
        Bound::Excluded(limit) => Some(format!("{exclusive} {limit}")),
        Bound::Unbounded => None,
    };
    let limits = [
        describe(allowed.start_bound(), "at least", "above"),
        describe(allowed.end_bound(), "at most", "below"),
    ];
    let limits: Vec<String> = limits.into_iter().flatten().collect();
    Err(invalid(field, format!("must be {}, but is {wrong}", limits.join(" and "))))
}

/// Counts are read as signed, so that a negative one is told its range. That must exclude them.
pub fn count(field: &str, value: Option<i64>, allowed: impl RangeBounds<i64>) -> Result<Option<usize>> {
    Ok(within(field, value, allowed)?.map(|count| count as usize))
}

pub fn check_entries(field: &str, entries: usize, most: usize) -> Result<()> {
    if (1..=most).contains(&entries) {
        return Ok(());
    }
    Err(invalid(field, format!("must have from 1 to {most} entries, but has {entries}")))
}

pub fn non_empty(field: &str, text: String) -> Result<String> {
    if text.is_empty() { Err(invalid(field, "must not be empty")) } else { Ok(text) }
}

pub fn checked_stops(stops: Vec<String>, most: usize) -> Result<Vec<String>> {
    if stops.len() > most {
        return Err(invalid("stop", format!("must have at most {most} strings, but has {}", stops.len())));
    }
    if stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
        return Err(invalid("stop", format!("must have strings of 1 to {MAX_STOP_BYTES} bytes")));
    }
    Ok(stops)
}

/// For text that is copied into headers, messages or every sequence.
pub fn short(field: &str, text: Option<String>) -> Result<Option<String>> {
    if text.as_ref().is_some_and(|text| text.len() > MAX_NAME_BYTES) {
        return Err(invalid(field, format!("must have at most {MAX_NAME_BYTES} bytes")));
    }
    Ok(text)
}
