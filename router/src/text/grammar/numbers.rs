//! llguidance writes a number with bounds in plain digits only, which would turn a model's `1e-5` into `1`.

use serde_json::Value;

use super::alternatives::Plain;
use super::lark::any_of;

const MAX_EXPONENT: i32 = 99;
const MANTISSA: &str = r"[1-9](\.[0-9]+)?";
/// Each with whether it is a lower one, and whether the bound itself fits.
const BOUNDS: [(&str, bool, bool); 4] = [
    ("minimum", true, true),
    ("exclusiveMinimum", true, false),
    ("maximum", false, true),
    ("exclusiveMaximum", false, false),
];

pub fn has_bounded_number(schema: &Value) -> bool {
    match schema {
        Value::Array(schemas) => schemas.iter().any(has_bounded_number),
        Value::Object(keywords) => {
            let is_bounded = BOUNDS.iter().any(|(key, ..)| keywords.get(*key).is_some_and(Value::is_number));
            (is_bounded && schema["type"] != "integer") || keywords.values().any(has_bounded_number)
        }
        _ => false,
    }
}

/// A lexeme for the numbers in normalised scientific notation that fit the schema's bounds.
pub fn with_exponents(schema: &Plain) -> Option<String> {
    let read = |(key, is_lower, fits): (&str, _, _)| Some((schema.get(key)?.as_f64()?, is_lower, fits));
    let bounds: Vec<(f64, bool, bool)> = BOUNDS.into_iter().filter_map(read).collect();
    if bounds.is_empty() || schema.contains_key("multipleOf") {
        return None;
    }
    let with_sign = |(prefix, sign): (&str, f64)| {
        let mut magnitudes = format!("/{MANTISSA}[eE][+-]?[0-9]{{1,2}}/");
        for &(bound, is_lower, fits) in &bounds {
            match (bound * sign, is_lower == (sign > 0.0)) {
                (..=0.0, true) => {}
                (..=0.0, false) => return None,
                (least, true) => magnitudes += &format!(" & /{}/", above(least, fits)),
                (most, false) => magnitudes += &format!(" & ~/{}/", above(most, !fits)),
            }
        }
        Some(format!("{prefix} ({magnitudes})"))
    };
    let signs: Vec<String> = [("", 1.0), (r#""-""#, -1.0)].into_iter().filter_map(with_sign).collect();
    (!signs.is_empty()).then(|| any_of(signs))
}

/// A pattern for the numbers above a positive one.
fn above(bound: f64, or_equal: bool) -> String {
    let written = format!("{bound:e}");
    let (mantissa, exponent) = written.split_once('e').expect("it is written with an exponent");
    let exponent: i32 = exponent.parse().expect("an exponent is an integer");
    let escaped = |digits: &str| digits.replace('.', r"\.");
    let (is_whole, same) = (!mantissa.contains('.'), escaped(mantissa));
    let point = if is_whole { r"\." } else { "" };

    let mut mantissas = vec![format!("{same}{point}0*[1-9][0-9]*")];
    mantissas.extend(or_equal.then(|| format!("{same}({point}0+)?")));
    for (at, digit) in mantissa.bytes().enumerate().filter(|(_, digit)| (b'0'..=b'8').contains(digit)) {
        let rest = if at == 0 { r"(\.[0-9]+)?" } else { "[0-9]*" };
        mantissas.push(format!("{}[{}-9]{rest}", escaped(&mantissa[..at]), char::from(digit + 1)));
    }
    let higher = (exponent + 1).max(-MAX_EXPONENT)..=MAX_EXPONENT;
    let higher = (!higher.is_empty()).then(|| format!("|{MANTISSA}[eE]{}", any_exponent(higher)));
    format!(
        "({})[eE]{}{}",
        mantissas.join("|"),
        any_exponent(exponent..=exponent),
        higher.unwrap_or_default()
    )
}

fn any_exponent(exponents: impl Iterator<Item = i32>) -> String {
    let spell = |exponent: i32| match exponent {
        ..0 => format!("-0?{}", -exponent),
        0 => "[+-]?0?0".into(),
        _ => format!("[+]?0?{exponent}"),
    };
    format!("({})", exponents.map(spell).collect::<Vec<_>>().join("|"))
}
