//! JSON exactly as Python's `json.dumps` writes it, since that is what chat models were trained on.

use serde_json::Value;

pub struct JsonStyle {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    pub item_separator: String,
    pub key_separator: String,
}

pub fn to_python_json(value: &Value) -> String {
    JsonStyle { ensure_ascii: false, indent: None, item_separator: ", ".into(), key_separator: ": ".into() }
        .dumps(value)
}

impl JsonStyle {
    pub fn dumps(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(&mut out, value, 0);
        out
    }

    fn write(&self, out: &mut String, value: &Value, depth: usize) {
        match value {
            Value::Array(items) => {
                self.write_members(out, ['[', ']'], items.iter().map(|item| (None, item)), depth)
            }
            Value::Object(fields) => {
                self.write_members(
                    out,
                    ['{', '}'],
                    fields.iter().map(|(key, item)| (Some(key), item)),
                    depth,
                );
            }
            Value::String(text) => self.write_string(out, text),
            Value::Number(number) if number.is_f64() => {
                out.push_str(&float(number.as_f64().unwrap_or_default()))
            }
            other => out.push_str(&other.to_string()),
        }
    }

    fn write_members<'a>(
        &self,
        out: &mut String,
        [open, close]: [char; 2],
        members: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        depth: usize,
    ) {
        let is_empty = members.len() == 0;
        out.push(open);
        for (index, (key, value)) in members.enumerate() {
            if index > 0 {
                out.push_str(&self.item_separator);
            }
            self.break_line(out, depth + 1);
            if let Some(key) = key {
                self.write_string(out, key);
                out.push_str(&self.key_separator);
            }
            self.write(out, value, depth + 1);
        }
        if !is_empty {
            self.break_line(out, depth);
        }
        out.push(close);
    }

    fn break_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, out: &mut String, text: &str) {
        for character in Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                out.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                out.push(character);
            }
        }
    }
}

/// Rust and Python choose as many digits, but Python rounds a tie in the last to even, and gives an
/// exponent a sign and two places.
fn float(number: f64) -> String {
    let shortest = format!("{number:?}");
    let places = shortest.split(['.', 'e']).nth(1).filter(|_| shortest.contains('.')).map_or(0, str::len);
    let even =
        if shortest.contains('e') { format!("{number:.places$e}") } else { format!("{number:.places$}") };
    let text = if even.parse() == Ok(number) { even } else { shortest };
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn it_reads_back_as_the_same_value() {
        let value = json!({"a\"\n": [1, -0.5, 1e30, u64::MAX, null, true, {}, [], "\0é😀"], "": {"b": [[]]}});
        assert_eq!(serde_json::from_str::<Value>(&super::to_python_json(&value)).unwrap(), value);
    }

    #[test]
    fn floats_are_written_as_python_writes_them() {
        for text in
            ["1390636512309610.2", "2.9802322387695312e-08", "1e-05", "0.0001", "1e+16", "-0.0", "5e-324"]
        {
            assert_eq!(super::float(text.parse().unwrap()), text);
        }
    }
}
