//! Keeps the labels that come from callers few and harmless.

use std::collections::HashSet;
use std::fmt::Write;
use std::sync::{Mutex, PoisonError};

pub const MAX_ID_BYTES: usize = 256;
const BASE_MODEL: &str = "__base_model__";
const OTHERS: &str = "__other__";

/// The first adapters to be served keep labels of their own. All others share one.
pub struct PerAdapter {
    most: usize,
    labelled: Mutex<HashSet<String>>,
}

impl PerAdapter {
    pub fn new(most: usize) -> Self {
        Self { most, labelled: Mutex::default() }
    }

    /// Only an adapter that `has_loaded` takes a place, so made-up names cannot use them up.
    pub fn label(&self, id: Option<&str>, has_loaded: bool) -> String {
        let Some(id) = id else { return BASE_MODEL.into() };
        let mut labelled = self.labelled.lock().unwrap_or_else(PoisonError::into_inner);
        if has_loaded && labelled.len() < self.most && id.len() <= MAX_ID_BYTES {
            labelled.insert(id.into());
        }
        if labelled.contains(id) { label_value(id) } else { OTHERS.into() }
    }
}

/// Percent-encodes what has a meaning in the text format or in a list. The exporter's own escaping
/// writes `\"` and `"` alike, and Prometheus refuses a second series with the same labels.
pub fn label_value(text: &str) -> String {
    let mut value = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_ascii_control() || matches!(character, '"' | '\\' | ',' | '%' | '#') {
            let _ = write!(value, "%{:02X}", character as u32);
        } else {
            value.push(character);
        }
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_adapters_that_load_get_labels() {
        let labels = PerAdapter::new(2);
        let long = "a".repeat(MAX_ID_BYTES + 1);
        let asked =
            [("ghost", false), (&long, true), ("a", true), ("b\\\"\n", true), ("c", true), ("a", false)];
        let given = asked.map(|(id, has_loaded)| labels.label(Some(id), has_loaded));
        assert_eq!(given, [OTHERS, OTHERS, "a", "b%5C%22%0A", OTHERS, "a"]);
        assert_eq!(labels.label(None, false), BASE_MODEL);
    }
}
