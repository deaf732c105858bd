//! Which web pages may call the server.

use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use axum::http::{HeaderName, HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, Any, CorsLayer, ExposeHeaders};

use crate::types::options::CorsOptions;

pub fn layer(options: &CorsOptions, needs_key: bool) -> Result<CorsLayer> {
    let credentials = options.cors_allow_credentials;
    let methods: Vec<String> = options.cors_allow_method.iter().map(|method| method.to_uppercase()).collect();
    let origins =
        read::<HeaderValue, AllowOrigin>("--cors-allow-origin", &options.cors_allow_origin, credentials)?;
    let methods = read::<Method, AllowMethods>("--cors-allow-method", &methods, credentials)?;
    let mut allowed = options.cors_allow_header.clone();
    allowed.extend(needs_key.then(|| "authorization".into()));
    let allowed = read::<HeaderName, AllowHeaders>("--cors-allow-header", &allowed, credentials)?;
    let exposed =
        read::<HeaderName, ExposeHeaders>("--cors-expose-header", &options.cors_expose_header, credentials)?;
    Ok(CorsLayer::new()
        .allow_origin(origins)
        .allow_methods(methods)
        .allow_headers(allowed)
        .expose_headers(exposed)
        .allow_credentials(credentials))
}

fn read<Item: FromStr, Rule: From<Any> + From<Vec<Item>>>(
    flag: &str,
    values: &[String],
    credentials: bool,
) -> Result<Rule> {
    if values.iter().any(|value| value == "*") {
        ensure!(
            !credentials,
            "browsers send no credentials where {flag} is `*`. List the values with {flag}"
        );
        return Ok(Any.into());
    }
    let parse = |value: &String| value.parse().map_err(|_| anyhow!("{flag} {value:?} is not valid in HTTP"));
    Ok(values.iter().map(parse).collect::<Result<Vec<Item>>>()?.into())
}
