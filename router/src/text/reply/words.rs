//! The notation in which formats are described, and the matching of text against it.
//!
//! Words are separated by spaces, and a model may put white space before each. `a OR b` is either word,
//! and `[[ ... ]]` may be left out. `NAME`, even inside a word, is a function's name; `ID` is a call's
//! id, `KEY` an argument's name, and `ARGUMENTS` all the arguments. A special token is a word of its own.

pub const WHITE_SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

#[derive(PartialEq)]
pub enum Word {
    OneOf(Vec<&'static str>),
    Optional(Vec<Word>),
    Name { before: &'static str, after: &'static str },
    Id,
    Key,
    Arguments,
}

pub fn words(description: &'static str) -> Vec<Word> {
    read_group(&mut description.split_whitespace())
}

fn read_group(parts: &mut impl Iterator<Item = &'static str>) -> Vec<Word> {
    let mut words = Vec::new();
    while let Some(part) = parts.next() {
        match (part, words.last_mut(), part.split_once("NAME")) {
            ("]]", ..) => break,
            ("[[", ..) => words.push(Word::Optional(read_group(parts))),
            ("OR", Some(Word::OneOf(texts)), _) => texts.extend(parts.next()),
            ("ID", ..) => words.push(Word::Id),
            ("KEY", ..) => words.push(Word::Key),
            ("ARGUMENTS", ..) => words.push(Word::Arguments),
            (.., Some((before, after))) => words.push(Word::Name { before, after }),
            _ => words.push(Word::OneOf(vec![part])),
        }
    }
    words
}

/// The texts with which these words can begin.
pub fn markers(words: &[Word]) -> &[&'static str] {
    match words.first() {
        Some(Word::OneOf(texts)) => texts,
        _ => &[],
    }
}

/// Their shortest form, with no white space.
pub fn spell(words: &[Word]) -> String {
    words.iter().filter_map(|word| markers(std::slice::from_ref(word)).first().copied()).collect()
}

/// The words before `ARGUMENTS`, and those after it.
pub fn around_arguments(call: &[Word]) -> (&[Word], &[Word]) {
    let mut sides = call.split(|word| *word == Word::Arguments);
    (sides.next().unwrap_or_default(), sides.next().unwrap_or_default())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Miss {
    /// More text may yet make it a match.
    NotYet,
    Never,
}

/// How far a text has matched, and what stood in the words' gaps.
#[derive(Clone, Default)]
pub struct Matched {
    pub end: usize,
    /// An index into the names.
    pub function: Option<usize>,
    pub key: String,
}

impl Matched {
    /// Goes on from here with `words`.
    pub fn then(mut self, words: &[Word], text: &str, names: &[String]) -> Result<Self, Miss> {
        for (index, word) in words.iter().enumerate() {
            let rest = text[self.end..].trim_start_matches(WHITE_SPACE);
            let length = match word {
                Word::Optional(inner) => {
                    match self.clone().then(inner, text, names) {
                        Err(Miss::Never) => {}
                        outcome => self = outcome?,
                    }
                    continue;
                }
                Word::OneOf(texts) => longest_prefix(rest, texts.iter())?.1,
                Word::Name { before, after } => {
                    let spelled = names.iter().map(|name| format!("{before}{name}{after}"));
                    let (function, length) = longest_prefix(rest, spelled)?;
                    self.function = Some(function);
                    length
                }
                Word::Id => rest
                    .find(|letter: char| !letter.is_ascii_alphanumeric() && !"_-".contains(letter))
                    .ok_or(Miss::NotYet)?,
                Word::Key => {
                    let ends = markers(&words[index + 1..]).iter().filter_map(|end| rest.find(end));
                    let length = ends.min().ok_or(Miss::NotYet)?;
                    self.key = rest[..length].trim_end_matches(WHITE_SPACE).into();
                    length
                }
                Word::Arguments => return Err(Miss::Never),
            };
            self.end = text.len() - rest.len() + length;
        }
        Ok(self)
    }
}

/// The index and the length of the longest candidate with which the text begins.
fn longest_prefix(text: &str, candidates: impl Iterator<Item: AsRef<str>>) -> Result<(usize, usize), Miss> {
    let mut longest: Option<(usize, usize)> = None;
    for (index, candidate) in candidates.enumerate() {
        let candidate = candidate.as_ref();
        if text.starts_with(candidate) {
            longest =
                longest.filter(|(_, length)| *length > candidate.len()).or(Some((index, candidate.len())));
        } else if candidate.starts_with(text) {
            return Err(Miss::NotYet);
        }
    }
    longest.ok_or(Miss::Never)
}

/// Takes what comes before the first of `ends`, and returns that end's length if the text now begins
/// with one. What could be the start of one stays.
pub fn take_until(text: &mut String, ends: &[impl AsRef<str>]) -> (String, Option<usize>) {
    let stop = text.char_indices().map(|(at, _)| (at, longest_prefix(&text[at..], ends.iter())));
    let (at, outcome) = stop
        .chain([(text.len(), Err(Miss::NotYet))])
        .find(|(_, outcome)| *outcome != Err(Miss::Never))
        .expect("the text's end is a place to stop");
    (text.drain(..at).collect(), outcome.ok().map(|(_, length)| length))
}
