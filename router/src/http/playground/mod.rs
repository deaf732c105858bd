//! Serves the playground's files. They hold no data, so they need no key: the page asks for one.

use axum::Router;
use axum::http::header;
use axum::response::Redirect;
use axum::routing::get;

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Path, type and content.
const FILES: [(&str, &str, &str); 8] = [
    ("/playground", "text/html; charset=utf-8", include_str!("page.html")),
    ("/playground/page.css", "text/css; charset=utf-8", include_str!("page.css")),
    ("/playground/page.js", SCRIPT, include_str!("page.js")),
    ("/playground/column.js", SCRIPT, include_str!("column.js")),
    ("/playground/answer.js", SCRIPT, include_str!("answer.js")),
    ("/playground/attachments.js", SCRIPT, include_str!("attachments.js")),
    ("/playground/api.js", SCRIPT, include_str!("api.js")),
    ("/playground/snippets.js", SCRIPT, include_str!("snippets.js")),
];
const WITH_SLASH: &str = "/playground/";

/// A second fence: even if a model's output became markup, it could neither run nor call out.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

pub fn routes<State: Clone + Send + Sync + 'static>() -> Router<State> {
    // Relative, like all of the page's links, so that it works under a proxy's prefix.
    let redirect = Router::new().route(WITH_SLASH, get(Redirect::permanent("../playground")));
    FILES.into_iter().fold(redirect, |routes, (path, content_type, content)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, content)))
    })
}

pub fn has_path(path: &str) -> bool {
    path == WITH_SLASH || FILES.iter().any(|(own, ..)| *own == path)
}
