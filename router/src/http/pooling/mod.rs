//! The routes of vLLM, Cohere and TEI that classify, score and pool.

mod classify;
pub(super) mod fields;
mod predict;
mod raw;
pub(super) mod reply;
mod rerank;
mod score;

use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use utoipa::OpenApi;

use super::App;

/// Further paths of a route, each with the first.
const ALIASES: [(&str, &str); 3] =
    [("/v1/score", "/score"), ("/v1/rerank", "/rerank"), ("/v2/rerank", "/rerank")];

#[derive(OpenApi)]
#[openapi(paths(classify::classify, predict::predict, score::score, rerank::rerank, raw::pooling))]
struct Document;

pub(super) fn document() -> utoipa::openapi::OpenApi {
    let mut document = Document::openapi();
    for (alias, path) in ALIASES {
        let mut item = document.paths.paths[path].clone();
        if let Some(operation) = &mut item.post {
            operation.operation_id = Some(alias[1..].replace('/', "_"));
        }
        document.paths.paths.insert(alias.into(), item);
    }
    document
}

pub(super) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/classify", post(classify::classify))
        .route("/predict", post(predict::predict))
        .route("/pooling", post(raw::pooling))
        .route("/score", post(score::score))
        .route("/v1/score", post(score::score))
        .route("/rerank", post(rerank::rerank))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/v2/rerank", post(rerank::rerank))
}
