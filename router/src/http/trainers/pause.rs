//! Pausing and resuming the model.

use axum::Json;
use axum::extract::{RawQuery, State};
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};
use serde_json::{Value, json};

use crate::engine::PauseMode;
use crate::http::AppState;
use crate::http::errors::{OpenAiError, OpenAiErrorBody};
use crate::http::server::keys::Operator;
use crate::types::error::invalid;

/// Stop running the model. Requests that come meanwhile wait
#[utoipa::path(post, path = "/pause", tag = "Admin",
    params(("mode" = Option<String>, Query,
        description = "Open requests end (`abort`, the default), finish (`wait`) or stand still (`keep`)")),
    responses(
        (status = 200, description = "Nothing runs any more", body = Object),
        (status = "4XX", description = "The request is refused", body = OpenAiErrorBody),
    ),
)]
pub(in crate::http) async fn pause(
    _: Operator,
    State(app): AppState,
    RawQuery(query): RawQuery,
) -> Result<Json<Value>, OpenAiError> {
    let given = query.iter().flat_map(|query| query.split('&')).find_map(|pair| pair.strip_prefix("mode="));
    let mode = given.map(|mode| PauseMode::deserialize(StrDeserializer::<Error>::new(mode))).transpose();
    let mode = mode.map_err(|_| invalid("mode", "must be abort, wait or keep"))?;
    app.inference.engine.pause(mode.unwrap_or_default()).await;
    Ok(Json(json!({"status": "paused"})))
}

/// Go on after a pause
#[utoipa::path(post, path = "/resume", tag = "Admin", responses(
    (status = 200, description = "The model runs", body = Object),
    (status = "4XX", description = "The admin key is missing or wrong", body = OpenAiErrorBody),
))]
pub(in crate::http) async fn resume(_: Operator, State(app): AppState) -> Json<Value> {
    app.inference.engine.resume().await;
    Json(json!({"status": "resumed"}))
}

/// Whether the model is paused
#[utoipa::path(get, path = "/is_paused", tag = "Status", responses(
    (status = 200, description = "The answer is in `is_paused`", body = Object),
))]
pub(in crate::http) async fn is_paused(State(app): AppState) -> Json<Value> {
    Json(json!({"is_paused": app.inference.engine.load().is_paused}))
}
