//! From what a head puts out to what the caller asked for: probabilities, shorter vectors, similarities.

use crate::types::error::{Result, invalid};
use crate::types::proto::{Activation, Head, Task};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ActivationChoice {
    /// That of transformers' pipeline for the head.
    #[default]
    Classes,
    /// That of sentence-transformers' CrossEncoder.
    Score,
    Sigmoid,
    /// The logits as they are.
    Raw,
}

#[derive(Clone, Copy, Default)]
pub struct OutputOptions {
    pub activation: ActivationChoice,
    /// Keeps this many of an embedding's first values.
    pub dimensions: Option<usize>,
}

impl OutputOptions {
    pub(super) fn check(self, head: &Head) -> Result<()> {
        match self.dimensions {
            Some(_) if head.task() != Task::Embed => Err(invalid("dimensions", "applies to embeddings only")),
            Some(count) if count > head.width as usize => {
                Err(invalid("dimensions", format!("must be at most this model's own, {}", head.width)))
            }
            _ if head.normalizes && self.activation == ActivationChoice::Raw => {
                Err(invalid("use_activation", "cannot be false: this model normalizes its embeddings itself"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn apply(self, head: &Head, values: &mut Vec<f32>) {
        if let Some(count) = self.dimensions.filter(|&count| count < values.len()) {
            values.truncate(count);
            let length = if head.normalizes { norm(values) } else { 1.0 };
            values.iter_mut().for_each(|value| *value /= length);
        }
        let activation = match self.activation {
            _ if head.labels.is_empty() => Activation::Identity,
            ActivationChoice::Classes => head.activation(),
            ActivationChoice::Score => head.score_activation(),
            ActivationChoice::Sigmoid => Activation::Sigmoid,
            ActivationChoice::Raw => Activation::Identity,
        };
        match activation {
            Activation::Identity => {}
            Activation::Sigmoid => values.iter_mut().for_each(|value| *value = 1.0 / (1.0 + (-*value).exp())),
            Activation::Tanh => values.iter_mut().for_each(|value| *value = value.tanh()),
            Activation::Softmax => values.chunks_mut(head.labels.len()).for_each(softmax),
        }
    }
}

fn softmax(logits: &mut [f32]) {
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    logits.iter_mut().for_each(|logit| *logit = (*logit - highest).exp());
    let total: f32 = logits.iter().sum();
    logits.iter_mut().for_each(|logit| *logit /= total);
}

pub(super) fn cosine(one: &[f32], other: &[f32]) -> f32 {
    (dot(one, other) / f64::from(norm(one)) / f64::from(norm(other))) as f32
}

/// Never zero, as in torch's `normalize`.
fn norm(vector: &[f32]) -> f32 {
    (dot(vector, vector).sqrt() as f32).max(1e-12)
}

fn dot(one: &[f32], other: &[f32]) -> f64 {
    one.iter().zip(other).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
