//! llguidance writes a number with bounds in plain digits only, which would turn a model's `1e-5` into `1`.

use serde_json::Value;

use super::alternatives::Plain;

const EXPONENTS: std::ops::RangeInclusive<i32> = -30..=30;

/// A pattern for the numbers in scientific notation that fit the schema's bounds. Where a bound cuts
/// through a power of ten, only mantissas of up to two digits are allowed.
pub fn with_exponents(schema: &Plain) -> Option<String> {
    let bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
    let [least, most, above, below] = bounds.map(|key| schema.get(key).and_then(Value::as_f64));
    least.or(most).or(above).or(below).filter(|_| !schema.contains_key("multipleOf"))?;
    let fits = |text: String| {
        let number: f64 = text.parse().expect("it is written as a number");
        least.is_none_or(|bound| number >= bound)
            && most.is_none_or(|bound| number <= bound)
            && above.is_none_or(|bound| number > bound)
            && below.is_none_or(|bound| number < bound)
    };
    let spell = |exponent: i32| format!("{}0?{}", if exponent < 0 { "-" } else { "[+]?" }, exponent.abs());
    let mut patterns = Vec::new();
    for sign in ["", "-"] {
        let (whole, cut): (Vec<i32>, Vec<i32>) = EXPONENTS.partition(|exponent| {
            fits(format!("{sign}1e{exponent}")) && fits(format!("{sign}10e{exponent}"))
        });
        if !whole.is_empty() {
            let exponents: Vec<String> = whole.into_iter().map(spell).collect();
            patterns.push(format!(r"{sign}[1-9](\.[0-9]+)?[eE]({})", exponents.join("|")));
        }
        for exponent in cut {
            let fitting = (10..100).filter(|tenths| fits(format!("{sign}{tenths}e{}", exponent - 1)));
            let mantissas: Vec<String> = fitting
                .map(|tenths| match (tenths / 10, tenths % 10) {
                    (digit, 0) => format!(r"{digit}(\.0+)?"),
                    (digit, tenth) => format!(r"{digit}\.{tenth}0*"),
                })
                .collect();
            if !mantissas.is_empty() {
                patterns.push(format!("{sign}({})[eE]{}", mantissas.join("|"), spell(exponent)));
            }
        }
    }
    (!patterns.is_empty()).then(|| format!("/{}/", patterns.join("|")))
}
