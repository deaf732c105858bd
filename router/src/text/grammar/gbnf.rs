//! Grammars as vLLM takes them: in Lark, which llguidance reads, or in llama.cpp's GBNF.

/// Only GBNF has `::=` after a rule's name.
pub fn to_lark(grammar: &str) -> String {
    let is_name = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '-' | '_');
    let starts_rule = |text: &str| text.trim_start_matches(is_name).trim_start().starts_with("::=");
    if !grammar.lines().any(|line| starts_rule(line.trim_start())) {
        return grammar.into();
    }
    let (mut lark, mut rest) = (String::new(), grammar);
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' => delimited(rest, '"'),
            '[' => delimited(rest, ']'),
            '{' => delimited(rest, '}'),
            '#' => rest.find('\n').unwrap_or(rest.len()),
            ':' if rest.starts_with("::=") => 3,
            _ if is_name(first) => rest.find(|letter| !is_name(letter)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let word = &rest[..length];
        lark += &match first {
            '"' => word.replace('\n', "\\n"),
            '[' => format!("/{}/", class(word)),
            '.' => "/(?s:.)/".into(),
            ':' => ":".into(),
            // In Lark, a line break ends the rule.
            '#' | '\n' | '\r' => " ".into(),
            _ if is_name(first) => format!("{}{}", if starts_rule(rest) { "\n" } else { "" }, name(word)),
            _ => word.into(),
        };
        rest = &rest[length..];
    }
    lark
}

/// The length up to the first `close` that has no backslash.
fn delimited(text: &str, close: char) -> usize {
    let mut is_escaped = false;
    for (at, letter) in text.char_indices().skip(1) {
        if letter == close && !is_escaped {
            return at + 1;
        }
        is_escaped = letter == '\\' && !is_escaped;
    }
    text.len()
}

/// Escapes what means nothing in GBNF's classes, but does in a regular expression's.
fn class(word: &str) -> String {
    let (mut pattern, mut is_escaped) = (String::from("["), false);
    for letter in word.chars().skip(1) {
        if matches!(letter, '/' | '[' | '&' | '~') && !is_escaped {
            pattern.push('\\');
        }
        pattern.push(letter);
        is_escaped = letter == '\\' && !is_escaped;
    }
    pattern
}

/// Lark's rules have small letters, and no two names may become one.
fn name(word: &str) -> String {
    if word == "root" {
        return "start".into();
    }
    let spell = |letter: char| match letter {
        'a'..='z' | '0'..='9' => letter.to_string(),
        _ => format!("_{:x}", letter as u32),
    };
    std::iter::once("g".into()).chain(word.chars().map(spell)).collect()
}
