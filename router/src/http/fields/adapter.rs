//! The fields by which a request chooses its adapter, in both APIs.

use serde::Deserialize;
use utoipa::ToSchema;

use crate::adapters::AdapterChoice;
use crate::http::fields::controls::{check_entries, non_empty, short, within};
use crate::types::error::{Result, invalid};
use crate::types::proto::Merge;

const MAX_MERGED: usize = 32;

#[derive(Default, Deserialize, ToSchema)]
pub struct AdapterFields {
    /// Null, empty or `__base_model__` names no adapter.
    adapter_id: Option<String>,
    /// `hub`, `local`, `s3` or `pbase`, in any case. The default is the server's.
    adapter_source: Option<String>,
    /// The version that must serve the request, as an earlier reply's `x-adapter-digest` gave it.
    adapter_digest: Option<String>,
    /// For the adapter's source. The default is the `Authorization` header's bearer token.
    api_token: Option<String>,
    merged_adapters: Option<MergedAdapters>,
}

/// Several adapters from one source, served as one.
#[derive(Deserialize, ToSchema)]
struct MergedAdapters {
    #[schema(min_items = 1, max_items = 32)]
    ids: Vec<String>,
    /// One for each id.
    weights: Vec<f64>,
    /// `linear` (the default), `ties`, `dare_linear` or `dare_ties`.
    merge_strategy: Option<String>,
    /// The share of entries to keep. All strategies but `linear` need it above zero.
    #[schema(minimum = 0, maximum = 1)]
    density: Option<f64>,
    /// `total` (the default) or `frequency`.
    majority_sign_method: Option<String>,
}

impl AdapterFields {
    /// Each field that is unset here comes from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            adapter_id: self.adapter_id.filter(|id| !id.is_empty()).or(other.adapter_id),
            adapter_source: self.adapter_source.or(other.adapter_source),
            adapter_digest: self.adapter_digest.or(other.adapter_digest),
            api_token: self.api_token.or(other.api_token),
            merged_adapters: self.merged_adapters.or(other.merged_adapters),
        }
    }

    pub fn into_choice(self, api_key: Option<String>) -> Result<AdapterChoice> {
        if self.merged_adapters.is_some() && self.adapter_id.is_some() {
            return Err(invalid("adapter_id", "must be null when `merged_adapters` is set"));
        }
        Ok(AdapterChoice {
            id: short("adapter_id", self.adapter_id)?,
            merge: self.merged_adapters.map(MergedAdapters::checked).transpose()?,
            source: short("adapter_source", self.adapter_source)?,
            digest: short("adapter_digest", self.adapter_digest)?,
            token: short("api_token", self.api_token)?,
            api_key,
            may_be_path: false,
        })
    }
}

impl MergedAdapters {
    fn checked(self) -> Result<(Vec<String>, Merge)> {
        const IDS: &str = "merged_adapters.ids";
        const WEIGHTS: &str = "merged_adapters.weights";
        const DENSITY: &str = "merged_adapters.density";
        check_entries(IDS, self.ids.len(), MAX_MERGED)?;
        let id = |id| non_empty(IDS, short(IDS, Some(id))?.unwrap_or_default());
        let ids = self.ids.into_iter().map(id).collect::<Result<Vec<_>>>()?;
        if self.weights.len() != ids.len() {
            return Err(invalid(WEIGHTS, format!("must have {} entries, one for each id", ids.len())));
        }
        for &weight in &self.weights {
            within(WEIGHTS, Some(weight), -1e6..=1e6)?;
        }
        let strategies = ["linear", "ties", "dare_linear", "dare_ties"];
        let strategy = one_of("merged_adapters.merge_strategy", self.merge_strategy, &strategies)?;
        let signs = ["total", "frequency"];
        let majority_sign_method =
            one_of("merged_adapters.majority_sign_method", self.majority_sign_method, &signs)?;
        // LoRAX's default of zero would erase the adapters.
        let density = match within(DENSITY, self.density, 0.0..)?.unwrap_or(0.0).min(1.0) {
            _ if strategy == "linear" => 1.0,
            0.0 => return Err(invalid(DENSITY, format!("must be above 0 and at most 1 for {strategy}"))),
            density => density,
        };
        Ok((
            ids,
            Merge { folders: Vec::new(), weights: self.weights, strategy, density, majority_sign_method },
        ))
    }
}

/// In any case. The first is the default.
fn one_of(field: &str, given: Option<String>, allowed: &[&str]) -> Result<String> {
    let word = given.map_or_else(|| allowed[0].into(), |word| word.to_lowercase());
    if allowed.contains(&word.as_str()) {
        return Ok(word);
    }
    Err(invalid(field, format!("must be one of {}", allowed.join(", "))))
}
