//! Python's behaviour that chat templates rely on and minijinja lacks.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

pub fn add_to(environment: &mut Environment) {
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
    environment.set_unknown_method_callback(call_method);
}

fn call_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let argument = || from_args(arguments).map(|(text,): (&str,)| text);
    Ok(match (value.as_str(), method) {
        (Some(text), "removeprefix") => text.strip_prefix(argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(argument()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let middle = argument()?;
            text.split_once(middle).map_or((text, "", ""), |(head, tail)| (head, middle, tail)).into()
        }
        (Some(text), "rpartition") => {
            let middle = argument()?;
            text.rsplit_once(middle).map_or(("", "", text), |(head, tail)| (head, middle, tail)).into()
        }
        (Some(text), "rsplit") => {
            let (separator, cuts): (&str, Option<i64>) = from_args(arguments)?;
            let most = cuts.and_then(|cuts| usize::try_from(cuts).ok()).map_or(usize::MAX, |cuts| cuts + 1);
            text.rsplitn(most, separator).collect::<Vec<_>>().into_iter().rev().collect()
        }
        (Some(text), "index") => match text.find(argument()?) {
            Some(at) => text[..at].chars().count().into(),
            None => return Err(Error::new(ErrorKind::InvalidOperation, "substring not found")),
        },
        _ => pycompat::unknown_method_callback(state, value, method, arguments)?,
    })
}
