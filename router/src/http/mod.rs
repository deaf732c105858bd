//! The HTTP routes: each API in a folder, the server's status and the playground.

mod admin;
mod agents;
mod errors;
mod fields;
#[cfg(test)]
mod mutations;
mod native;
mod openai;
mod playground;
mod pooling;
mod replies;
mod server;
mod status;
mod tokens;
mod trainers;

use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn_with_state, map_request};
use axum::routing::{get, post};
use utoipa::OpenApi;
use utoipa_swagger_ui::{Config, SwaggerUi};

use self::fields::unknown::Fields;
use self::openai::request::Settings;
use self::server::body::BodyLimits;
pub use self::server::connections::serve;
use self::server::keys::Keys;
use self::server::{cors, keys, reports};
use self::status::Info;
use crate::inference::Inference;
use crate::launcher::Notes;
use crate::shards::Shards;
use crate::telemetry::{Metrics, Reporter};
use crate::types::AdapterName;
use crate::types::options::Options;

struct App {
    inference: Inference,
    info: Info,
    metrics: Metrics,
    gateway_lists_all_adapters: bool,
    started_at: u64,
    keys: Keys,
    bodies: BodyLimits,
    fields: Arc<Fields>,
    settings: Settings,
    /// The base model's, of which there is at least one.
    served_names: Vec<String>,
    server_info: serde_json::Value,
}

impl App {
    /// What a reply calls the model that wrote it.
    fn name_of(&self, adapter: Option<&AdapterName>) -> String {
        adapter.map_or(&self.served_names[0], |adapter| &adapter.id).clone()
    }
}

type AppState = axum::extract::State<Arc<App>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "Graft", description = "One base model and many LoRA adapters, chosen per request."),
    paths(
        native::generate,
        native::generate_stream,
        native::generate_or_stream,
        native::invocations,
        tokens::tokenize,
        tokens::detokenize,
        native::encoders::embed,
        native::encoders::classify_batch,
        openai::models,
        openai::completions::complete,
        openai::chat::chat,
        openai::embeddings::embed,
        agents::responses::respond,
        agents::anthropic::create_message,
        agents::anthropic::count_tokens,
        trainers::generate::generate,
        trainers::pause::pause,
        trainers::pause::resume,
        trainers::pause::is_paused,
        trainers::server_info::server_info,
        trainers::server_info::version,
        admin::inventory,
        admin::load,
        admin::unload,
        status::health,
        status::ping,
        status::ready,
        status::startup,
        status::info,
        status::metrics,
    )
)]
struct ApiDocument;

pub fn routes(
    options: &Options,
    shards: &Shards,
    inference: Inference,
    metrics: Metrics,
    reporter: Reporter,
    notes: &Notes,
) -> anyhow::Result<Router> {
    let info = Info::new(options, shards, &inference);
    let document = ApiDocument::openapi().merge_from(pooling::document());
    let mut served_names = options.adapters.served_model_names.clone();
    served_names.extend(served_names.is_empty().then(|| options.model_id.clone()));
    let largest_image = inference.images.as_ref().map_or(0, |images| images.limits.max_image_bytes);
    let app = Arc::new(App {
        settings: Settings {
            base_model: options.model_id.clone(),
            limits: options.limits,
            openai: options.openai.clone(),
        },
        server_info: trainers::server_info::describe(options, shards, &served_names[0]),
        served_names,
        inference,
        info,
        metrics,
        gateway_lists_all_adapters: options.telemetry.gateway_lists_all_adapters,
        started_at: openai::unix_time(),
        keys: Keys::new(options, notes)?,
        bodies: BodyLimits::new(options.client_timeout, largest_image),
        fields: Arc::new(Fields::new(&serde_json::to_value(&document)?, &options.model_id)),
    });
    let docs = SwaggerUi::new("/docs")
        .url("/api-doc/openapi.json", document)
        .config(Config::default().validator_url("none"));
    let inference_routes = Router::new()
        .route("/", post(native::generate_or_stream))
        .route("/invocations", post(native::invocations))
        .route("/generate", post(native::generate))
        .route("/generate_stream", post(native::generate_stream))
        .route("/embed", post(native::encoders::embed))
        .route("/classify_batch", post(native::encoders::classify_batch))
        .route("/v1/completions", post(openai::completions::complete))
        .route("/v1/chat/completions", post(openai::chat::chat))
        .route("/v1/embeddings", post(openai::embeddings::embed))
        .merge(pooling::routes())
        .route("/v1/responses", post(agents::responses::respond))
        .route("/v1/messages", post(agents::anthropic::create_message))
        .route("/inference/v1/generate", post(trainers::generate::generate))
        .route_layer(map_request(reports::count));
    Ok(inference_routes
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/v1/messages/count_tokens", post(agents::anthropic::count_tokens))
        .route("/pause", post(trainers::pause::pause))
        .route("/resume", post(trainers::pause::resume))
        .route("/is_paused", get(trainers::pause::is_paused))
        .route("/server_info", get(trainers::server_info::server_info))
        .route("/version", get(trainers::server_info::version))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*id}", get(openai::model))
        .route("/adapters", get(admin::inventory))
        .route("/v1/load_lora_adapter", post(admin::load))
        .route("/v1/unload_lora_adapter", post(admin::unload))
        .route("/", get(status::health))
        .route("/health", get(status::health))
        .route("/ping", get(status::ping))
        .route("/ready", get(status::ready))
        .route("/startup", get(status::startup))
        .route("/info", get(status::info))
        .route("/metrics", get(status::metrics))
        .merge(docs)
        .merge(playground::routes())
        .fallback(errors::no_such_route)
        .method_not_allowed_fallback(errors::wrong_method)
        .layer(from_fn_with_state(app.clone(), keys::guard))
        // Outside the guard, since a browser's preflight carries no key.
        .layer(cors::layer(&options.cors, app.keys.guard_all_routes())?)
        .layer(from_fn_with_state(Arc::new(reporter), reports::begin))
        .with_state(app))
}
