//! Refuses a field that no route would read, if it would have changed the answer: another server's, or one
//! of ours that is misplaced or misspelled. Harmless extras such as `user` and `metadata` pass.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::foreign::{FOREIGN_FIELDS, Scope};
use crate::types::error::{ErrorKind, Result, invalid};

/// Each costs a comparison with every field that is known.
const MAX_UNKNOWN_NAMES: usize = 256;
const MAX_MISSPELLED_BYTES: usize = 48;

/// An object's fields, or those of a list's objects. It has none if any are allowed.
#[derive(Default)]
struct Shape(HashMap<String, Shape>);

struct Route {
    body: Shape,
    generates: bool,
}

pub struct Fields {
    /// By path.
    routes: HashMap<String, Route>,
    base_model: String,
}

impl Shape {
    fn add(&mut self, schema: &Value, document: &Value) {
        let target =
            schema["$ref"].as_str().and_then(|reference| document.pointer(reference.strip_prefix('#')?));
        let parts = ["allOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array()).flatten();
        for part in parts.chain(target).chain(schema.get("items")) {
            self.add(part, document);
        }
        for (name, schema) in schema["properties"].as_object().into_iter().flatten() {
            self.0.entry(name.clone()).or_default().add(schema, document);
        }
    }
}

impl Route {
    /// Where it takes a field: at the top, or in an object of settings.
    fn place_of(&self, name: &str) -> Option<&'static str> {
        let is_in = |parent| self.body.0.get(parent).is_some_and(|shape: &Shape| shape.0.contains_key(name));
        let places = [
            (is_in("parameters"), "in `parameters`"),
            (is_in("sampling_params"), "in `sampling_params`"),
            (self.body.0.contains_key(name), "at the body's top"),
        ];
        places.into_iter().find_map(|(is_there, place)| is_there.then_some(place))
    }
}

impl Fields {
    /// The OpenAPI document says what each route reads.
    pub fn new(document: &Value, base_model: &str) -> Self {
        let routes = document["paths"].as_object().into_iter().flatten().filter_map(|(path, methods)| {
            let mut body = Shape::default();
            body.add(methods.pointer("/post/requestBody/content/application~1json/schema")?, document);
            let mut route = Route { body, generates: false };
            route.generates = route.place_of("temperature").is_some();
            Some((path.clone(), route))
        });
        Self { routes: routes.collect(), base_model: base_model.into() }
    }

    pub fn check(&self, path: &str, body: &Value) -> Result<()> {
        let Some(route) = self.routes.get(path) else { return Ok(()) };
        Check { fields: self, route, passed: HashSet::new() }.walk(body, &route.body, "")
    }
}

struct Check<'a> {
    fields: &'a Fields,
    route: &'a Route,
    /// Unknown names that are no misspelling.
    passed: HashSet<&'a str>,
}

impl<'a> Check<'a> {
    fn walk(&mut self, value: &'a Value, shape: &Shape, path: &str) -> Result<()> {
        match value {
            _ if shape.0.is_empty() => Ok(()),
            Value::Array(items) => items
                .iter()
                .enumerate()
                .try_for_each(|(index, item)| self.walk(item, shape, &format!("{path}[{index}]"))),
            Value::Object(fields) => {
                fields.iter().filter(|(_, value)| !value.is_null()).try_for_each(|(name, value)| {
                    let field =
                        || format!("{path}.{name:.MAX_MISSPELLED_BYTES$}").trim_start_matches('.').to_owned();
                    match shape.0.get(name) {
                        Some(inner) if inner.0.is_empty() => Ok(()),
                        Some(inner) => self.walk(value, inner, &field()),
                        None => self
                            .complaint(name, value, shape, path)?
                            .map_or(Ok(()), |it| Err(invalid(&field(), it))),
                    }
                })
            }
            _ => Ok(()),
        }
    }

    fn complaint(
        &mut self,
        name: &'a str,
        value: &Value,
        shape: &Shape,
        path: &str,
    ) -> Result<Option<String>> {
        let holds_settings = matches!(path, "" | "parameters" | "sampling_params");
        let applies = |scope: &Scope| match scope {
            Scope::Anywhere => holds_settings,
            Scope::Generation => holds_settings && self.route.generates,
            Scope::Encoding => holds_settings && !self.route.generates,
            Scope::Within(parent) => path.split('[').next() == Some(parent),
        };
        let mut groups = FOREIGN_FIELDS.iter().filter(|group| applies(&group.scope));
        let foreign = groups.find_map(|group| Some((group, group.is_neutral(name, value)?)));
        let is_base = name == "model" && (value == "" || *value == *self.fields.base_model);
        if foreign.is_some_and(|(_, is_neutral)| is_neutral) || is_base {
            return Ok(None);
        }
        if holds_settings && let Some(place) = self.route.place_of(name) {
            return Ok(Some(format!("belongs {place}")));
        }
        if let Some((group, _)) = foreign {
            return Ok(Some(format!("is not supported here. {}", group.way_out)));
        }
        let mut like_this =
            self.fields.routes.values().filter(|route| route.generates == self.route.generates);
        if holds_settings && like_this.any(|route| route.place_of(name).is_some()) {
            return Ok(Some("is another route's field. /docs lists this one's".into()));
        }
        if name.len() > MAX_MISSPELLED_BYTES || !self.passed.insert(name) {
            return Ok(None);
        }
        if self.passed.len() > MAX_UNKNOWN_NAMES {
            let cause =
                format!("the body may have at most {MAX_UNKNOWN_NAMES} different fields that are unknown");
            return Err(ErrorKind::Validation.because(cause));
        }
        let nested =
            shape.0.get("parameters").filter(|_| path.is_empty()).into_iter().flat_map(|it| it.0.keys());
        let meant = shape.0.keys().chain(nested).filter(|known| is_misspelling(name, known));
        Ok(meant
            .min_by_key(|known| (strsim::osa_distance(name, known), *known))
            .map(|known| format!("is unknown. Is it `{known}`?")))
    }
}

fn is_misspelling(name: &str, known: &str) -> bool {
    let [name, known] = [name, known].map(|text| text.to_lowercase().replace(['_', '-', ' '], ""));
    let slips = match known.len() {
        0..4 => 0,
        4..10 => 1,
        _ => 2,
    };
    name.len().abs_diff(known.len()) <= slips && strsim::osa_distance(&name, &known) <= slips
}
