//! What the replies of the routes that pool have in common.

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http::App;
use crate::http::openai::{random_id, unix_time};
use crate::http::replies::{self, Headers};
use crate::inference::{Input, Pooled, PoolingInput, PoolingJob};

/// What a reply needs of its request, which the job takes away.
pub struct Envelope {
    /// The adapter that answers, or else the base model.
    pub model: String,
    headers: Headers,
}

#[derive(Serialize, ToSchema)]
pub struct PooledList<Item> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    data: Vec<Item>,
    usage: PooledUsage,
}

#[derive(Serialize, ToSchema)]
pub struct PooledUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EncodingFormat {
    #[default]
    Float,
    Base64,
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(untagged)]
pub enum Values {
    Vector(Vec<f32>),
    /// A row for each token.
    Matrix(Vec<Vec<f32>>),
    /// Of little-endian 32-bit floats.
    Base64(String),
}

impl Envelope {
    pub(in crate::http) fn new<'a>(
        app: &App,
        job: &PoolingJob,
        texts: impl IntoIterator<Item = &'a String>,
    ) -> Self {
        let adapter = app.inference.adapters.name(&job.adapter);
        let characters = texts.into_iter().map(|text| text.chars().count()).sum();
        let headers = Headers::new(&app.info.model_id, adapter.as_ref(), characters);
        Self { model: app.name_of(adapter.as_ref()), headers }
    }

    /// `write` runs on another thread, with the model's name.
    pub async fn send<T: Send + 'static, Body: Serialize>(
        self,
        pooled: Pooled<T>,
        write: impl FnOnce(String, Pooled<T>) -> Body + Send + 'static,
    ) -> Response {
        let headers = self.headers.with_digest(pooled.adapter_digest.as_deref()).with_timings(pooled.timings);
        replies::json_of(headers, move || write(self.model, pooled)).await
    }
}

impl<Item> PooledList<Item> {
    pub fn new(id_prefix: &str, model: String, token_count: usize, data: Vec<Item>) -> Self {
        let (id, usage) = (reply_id(id_prefix), PooledUsage::new(token_count));
        Self { id, object: "list", created: unix_time(), model, data, usage }
    }
}

impl PooledUsage {
    pub fn new(token_count: usize) -> Self {
        Self { prompt_tokens: token_count, total_tokens: token_count }
    }
}

impl EncodingFormat {
    /// With a `row_width`, the numbers are those of one token after another.
    pub fn encode(self, numbers: Vec<f32>, row_width: Option<usize>) -> Values {
        match (self, row_width) {
            (Self::Base64, _) => {
                let bytes: Vec<u8> = numbers.into_iter().flat_map(f32::to_le_bytes).collect();
                Values::Base64(BASE64_STANDARD.encode(bytes))
            }
            (Self::Float, Some(width)) => Values::Matrix(numbers.chunks(width).map(Vec::from).collect()),
            (Self::Float, None) => Values::Vector(numbers),
        }
    }
}

pub fn reply_id(prefix: &str) -> String {
    format!("{prefix}-{}", random_id(24))
}

pub fn texts_of(inputs: &[PoolingInput]) -> impl Iterator<Item = &String> {
    inputs.iter().flat_map(|input| match input {
        PoolingInput::One(Input::Text(text)) => vec![text],
        PoolingInput::One(_) => Vec::new(),
        PoolingInput::Pair(first, second) => vec![first, second],
    })
}
