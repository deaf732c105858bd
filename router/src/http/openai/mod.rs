//! OpenAI's routes, with `model` naming the adapter.

pub(super) mod chat;
pub(super) mod chat_reply;
pub(super) mod completions;
pub(super) mod conversation;
pub(super) mod embeddings;
pub(super) mod envelope;
mod extensions;
pub(super) mod messages;
pub(super) mod reporting;
pub(super) mod request;
#[cfg(test)]
mod tests;
pub(super) mod tools;

use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::{Path, State};
use axum::{Extension, Json};
use rand::distr::{Alphanumeric, SampleString};
use serde::Serialize;
use utoipa::ToSchema;

pub(super) use self::messages::{Message, for_template};
pub(super) use self::request::Prompts;
use super::errors::OpenAiError;
use super::{App, AppState};
use crate::types::error::ErrorKind;
use crate::types::identity::Identity;

#[derive(Serialize, ToSchema)]
pub(super) struct ModelList {
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// An adapter's base model.
    parent: Option<String>,
    max_model_len: usize,
}

/// Adapters that callers have loaded may be private, so they are never listed.
fn public_models(app: &App, caller: &Identity) -> Vec<Model> {
    let model = |id: &String, parent: Option<&String>| Model {
        id: id.clone(),
        object: "model",
        created: app.started_at,
        owned_by: "graft",
        parent: parent.cloned(),
        max_model_len: app.inference.limits.max_total_tokens,
    };
    let ids = app.inference.adapters.public_ids();
    let adapters = ids.iter().filter(|id| caller.may_use(id)).map(|id| model(id, app.served_names.first()));
    app.served_names.iter().map(|name| model(name, None)).chain(adapters).collect()
}

/// The base model, and the adapters that were named or loaded at the start
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses(
    (status = 200, description = "The base model comes first", body = ModelList),
))]
pub(super) async fn models(State(app): AppState, Extension(caller): Extension<Identity>) -> Json<ModelList> {
    Json(ModelList { object: "list", data: public_models(&app, &caller) })
}

pub(super) async fn model(
    State(app): AppState,
    Extension(caller): Extension<Identity>,
    Path(id): Path<String>,
) -> Result<Json<Model>, OpenAiError> {
    let model = public_models(&app, &caller).into_iter().find(|model| model.id == id);
    Ok(Json(model.ok_or_else(|| ErrorKind::NoSuchRoute.because(format!("/v1/models does not list '{id}'")))?))
}

pub(super) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

pub(super) fn random_id(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length)
}
