//! The operator's routes: what is resident, and vLLM's way to name an adapter.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::AppState;
use super::errors::{OpenAiError, OpenAiErrorBody};
use crate::adapters::{AdapterUse, Named, Version};
use crate::http::fields::controls::{non_empty, short};
use crate::http::server::body::JsonBody;
use crate::http::server::keys::Operator;
use crate::http::server::reports::ItsReport;
use crate::types::error::{Result, invalid};
use crate::types::stats::TierUse;

#[derive(Serialize, ToSchema)]
pub(super) struct Inventory {
    /// Those in memory, most recently used first.
    adapters: Vec<AdapterUse>,
    names: BTreeMap<String, Name>,
    device: TierUse,
    /// Beyond those on the device.
    host: TierUse,
    disk: TierUse,
}

#[derive(Serialize, ToSchema)]
struct Name {
    #[serde(flatten)]
    version: Version,
    from_file: bool,
    /// The digest that serves it: the newest that has loaded.
    served: Option<String>,
    /// Why the source's current version did not serve the last request.
    error: Option<String>,
}

impl From<&Named> for Name {
    fn from(named: &Named) -> Self {
        let (version, served) = (named.version.clone(), named.served().map(Into::into));
        Self { version, from_file: named.from_file, served, error: named.fault.clone() }
    }
}

/// The adapters in memory, the names, and how full each tier is
#[utoipa::path(get, path = "/adapters", tag = "Admin", responses(
    (status = 200, description = "The inventory", body = Inventory),
    (status = "4XX", description = "The admin key is missing or wrong", body = OpenAiErrorBody),
))]
pub(super) async fn inventory(_: Operator, State(app): AppState) -> Result<Json<Inventory>, OpenAiError> {
    let all = &app.inference.adapters;
    let (disk, adapters) = (all.store.describe().await?, all.in_memory().await);
    let [device, host] = all.budget.tiers(&adapters);
    Ok(Json(Inventory {
        device,
        host,
        disk: disk.into(),
        names: all.names.table().iter().map(|(name, named)| (name.clone(), named.into())).collect(),
        adapters,
    }))
}

#[derive(Deserialize, ToSchema)]
struct LoadRequest {
    lora_name: String,
    /// An adapter's id: a folder, a Hub id, ...
    lora_path: String,
    /// Guessed from `lora_path` if absent.
    adapter_source: Option<String>,
    /// Without it, the name follows new weights under the same path.
    adapter_digest: Option<String>,
    /// Whether the name may already be in use.
    load_inplace: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Loaded {
    lora_name: String,
    adapter_digest: String,
}

/// Load an adapter, and give it a name that every caller may use
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "Admin", request_body = LoadRequest, responses(
    (status = 200, description = "It is loaded", body = Loaded),
    (status = "4XX", description = "The request or the adapter is refused", body = OpenAiErrorBody),
))]
pub(super) async fn load(
    operator: Operator,
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Json<Loaded>, OpenAiError> {
    let request: LoadRequest = body?.parse()?;
    let required = |field, text| non_empty(field, short(field, Some(text))?.unwrap_or_default());
    let lora_name = required("lora_name", request.lora_name)?;
    report.note_lora_name(&lora_name);
    let adapters = &app.inference.adapters;
    if lora_name == app.info.model_id || adapters.is_base_name(&lora_name) {
        return Err(invalid("lora_name", "must not be the base model's").into());
    }
    let id = required("lora_path", request.lora_path)?;
    let source = match short("adapter_source", request.adapter_source)? {
        None => adapters.source_of_path(&id).await,
        stated => stated,
    };
    let digest = short("adapter_digest", request.adapter_digest)?;
    let version = Version { id, source, digest, confined: operator.is_confined };
    let replace = request.load_inplace == Some(true);
    let adapter_digest = adapters.give_name(lora_name.clone(), version, replace, report.span()).await?;
    report.note_digest(&adapter_digest);
    Ok(Json(Loaded { lora_name, adapter_digest }))
}

#[derive(Deserialize, Serialize, ToSchema)]
pub(super) struct Unloaded {
    lora_name: String,
}

/// Take a name away. Its running requests finish
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Admin", request_body = Unloaded, responses(
    (status = 200, description = "The name is gone", body = Unloaded),
    (status = "4XX", description = "The request is refused", body = OpenAiErrorBody),
))]
pub(super) async fn unload(
    _: Operator,
    State(app): AppState,
    Extension(report): ItsReport,
    body: Result<JsonBody>,
) -> Result<Json<Unloaded>, OpenAiError> {
    let request: Unloaded = body?.parse()?;
    report.note_lora_name(&request.lora_name);
    app.inference.adapters.take_name(&request.lora_name)?;
    Ok(Json(request))
}
