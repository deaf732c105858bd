//! Which of a model's or an adapter's heads serves a request.

use std::sync::Arc;

use crate::types::AdapterName;
use crate::types::error::{ErrorKind, Result};
use crate::types::proto::{Head, Task};

/// The first that serves any of `tasks`, or the very first if there are none.
pub fn choose(heads: &[Arc<Head>], tasks: &[Task], adapter: Option<&AdapterName>) -> Result<Arc<Head>> {
    if let Some(head) = heads.iter().find(|head| tasks.is_empty() || tasks.contains(&head.task())) {
        return Ok(head.clone());
    }
    let owner = adapter.map_or("this model".into(), |name| format!("adapter '{}'", name.id.escape_debug()));
    let wanted: Vec<_> = tasks.iter().map(|&task| purpose_and_routes(task).0).collect();
    let served = heads.iter().map(|head| purpose_and_routes(head.task()));
    let served: Vec<_> = served.map(|(purpose, routes)| format!("{purpose} with {routes}")).collect();
    Err(ErrorKind::Unservable.because(format!(
        "{owner} has no head to {}. Name an adapter that has one. This one can {}",
        wanted.join(" or "),
        served.join(", and ")
    )))
}

fn purpose_and_routes(task: Task) -> (&'static str, &'static str) {
    match task {
        Task::Generate => ("generate text", "/generate or /v1/chat/completions"),
        Task::Embed => ("embed texts", "/embed or /v1/embeddings"),
        Task::Classify => ("classify texts", "/classify and `input`, /predict or /rerank"),
        Task::EmbedTokens => ("embed tokens", "/pooling"),
        Task::ClassifyTokens => ("classify tokens", "/classify and `inputs`, /classify_batch or /pooling"),
    }
}
