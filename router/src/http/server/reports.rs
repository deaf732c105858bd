//! Gives every request an id and a report, and notes how it was answered.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::Response;

use crate::telemetry::{Report, Reporter};
use crate::types::error::RequestError;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_ID_BYTES: usize = 128;

pub type ItsReport = Extension<Report>;

pub async fn begin(State(reporter): State<Arc<Reporter>>, mut request: Request, next: Next) -> Response {
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let given = given.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
    let id = given.map_or_else(|| format!("{:016x}", rand::random::<u64>()), str::to_owned);
    let report = reporter.begin(&id, &request);
    request.extensions_mut().insert(report.clone());

    let mut response = next.run(request).await;
    report.note_status(response.status());
    if let Some(error) = response.extensions_mut().remove::<RequestError>() {
        report.note_error(error);
    }
    response.headers_mut().extend(HeaderValue::try_from(id).map(|id| (REQUEST_ID, id)));
    response
}

/// For the routes that run the model.
pub async fn count(Extension(report): ItsReport, request: Request) -> Request {
    if request.method() == Method::POST {
        report.count();
    }
    request
}
