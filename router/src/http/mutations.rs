//! For property tests: bodies that are valid but for a few values or bytes.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::http::server::body::{JsonBody, parse_object};
use crate::types::options::Limits;

pub const LIMITS: Limits = Limits {
    max_concurrent_requests: 8,
    max_requests_per_adapter: None,
    max_queue_time: None,
    max_best_of: 2,
    max_stop_sequences: 4,
    max_input_length: 100,
    max_total_tokens: 200,
};

/// PROPTEST_CASES and PROPTEST_RNG_SEED override it, for a longer search.
pub fn seeded() -> ProptestConfig {
    ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() }
}

fn any_json() -> impl Strategy<Value = Value> {
    let edges = json!([
        null,
        true,
        false,
        0,
        -1,
        1,
        2,
        0.5,
        1e-300,
        1e300,
        -1e300,
        i64::MIN,
        i64::MAX,
        u64::MAX,
        "",
        "{}",
        "\0",
        "regex",
        "text",
        "json_schema",
        "ties",
        "required",
        "none",
        "tool",
        "[{\"role\": \"user\"}]",
        [],
        {},
    ]);
    let leaf = prop_oneof![
        4 => select(edges.as_array().unwrap().clone()),
        1 => any::<f64>().prop_map(Value::from),
        1 => ".{0,50}".prop_map(Value::from),
    ];
    let nested = leaf.clone().prop_recursive(3, 16, 3, |inner| {
        let key = "type|text|name|function|schema|properties|required|.{0,3}";
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            vec((key, inner), 0..3).prop_map(Value::from_iter),
        ]
    });
    prop_oneof![3 => leaf, 1 => nested]
}

fn pointers(value: &Value, own: String) -> Vec<String> {
    let inner: Vec<(String, &Value)> = match value {
        Value::Array(items) => items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, item)| (key.clone(), item)).collect(),
        _ => Vec::new(),
    };
    inner
        .into_iter()
        .flat_map(|(key, item)| pointers(item, format!("{own}/{key}")))
        .chain([own.clone()])
        .collect()
}

/// `None` where the result is no JSON object.
pub fn mutated(valid: Value) -> impl Strategy<Value = Option<Value>> {
    let places = select(pointers(&valid, String::new()));
    let byte = proptest::option::weighted(0.2, any::<(Index, u8)>());
    (vec((places, any_json()), 0..4), byte).prop_map(move |(changes, byte)| {
        let mut json = valid.clone();
        for (place, value) in changes {
            if let Some(old) = json.pointer_mut(&place) {
                *old = value;
            }
        }
        let mut bytes = json.to_string().into_bytes();
        if let Some((at, byte)) = byte {
            *at.get_mut(&mut bytes) = byte;
        }
        parse_object(&bytes).ok()
    })
}

pub fn body(json: Value) -> JsonBody {
    JsonBody { json, caller: Default::default() }
}
