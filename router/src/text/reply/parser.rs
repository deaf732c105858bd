//! Splits a reply into its parts while it arrives. The grammar sees to it that calls are well formed.

use std::sync::Arc;

use super::arguments::ArgumentReader;
use super::formats::BARE_BEGINNINGS;
use super::words::{Matched, Miss, Word, around_arguments, markers, take_until};
use super::{Beginning, CallRules, ReplyRules};

#[derive(Debug, PartialEq)]
pub enum ReplyPart {
    Reasoning(String),
    Text(String),
    Call {
        name: String,
    },
    /// More of the latest call's arguments, as JSON.
    Arguments(String),
}

pub struct ReplyParser {
    rules: Arc<ReplyRules>,
    state: State,
    /// Text whose meaning is still open.
    unread: String,
    /// The same in its pieces, while the reply's next part is unknown. Special tokens are marked.
    undecided: Vec<(String, bool)>,
    /// Line breaks, which belong to the format if a marker is next to them.
    line_breaks: String,
    follows_marker: bool,
    parts: Vec<ReplyPart>,
}

enum State {
    Start {
        may_reason: bool,
    },
    Reasoning,
    Answer,
    /// Words that mean nothing in themselves.
    Skip(&'static [Word], Box<State>),
    CallHead,
    Arguments {
        call: PendingCall,
        reader: ArgumentReader,
    },
    CallTail(PendingCall),
    AfterCall,
    Done,
}

struct PendingCall {
    tail: &'static [Word],
    function: Option<usize>,
    /// Those that came before the function's name.
    early_arguments: String,
}

/// The next state, and whether it can go on at once.
type Transition = (State, bool);

impl ReplyParser {
    pub fn new(rules: Arc<ReplyRules>) -> Self {
        Self {
            state: match rules.beginning {
                Beginning::InReasoning => State::Reasoning,
                beginning => State::Start { may_reason: beginning == Beginning::MayReason },
            },
            follows_marker: matches!(rules.beginning, Beginning::InReasoning | Beginning::AfterReasoning),
            rules,
            unread: String::new(),
            undecided: Vec::new(),
            line_breaks: String::new(),
            parts: Vec::new(),
        }
    }

    /// A special token is no part of the reasoning or the answer, but may be one of the format's words.
    pub fn push(&mut self, text: &str, is_special: bool) -> Vec<ReplyPart> {
        self.take(text, is_special);
        std::mem::take(&mut self.parts)
    }

    /// Text that was held back because it looked like the start of something else.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        if let State::Start { .. } = self.state {
            self.begin_answer();
        }
        self.flush();
        self.release_line_breaks();
        std::mem::take(&mut self.parts)
    }

    /// Whether there are calls, and none is cut short.
    pub fn has_whole_calls(&self) -> bool {
        match &self.state {
            State::CallTail(call) => call.function.is_some(),
            state => matches!(state, State::AfterCall | State::Done),
        }
    }

    fn take(&mut self, text: &str, is_special: bool) {
        match self.state {
            State::Start { .. } => self.undecided.push((text.into(), is_special)),
            State::Reasoning | State::Answer if is_special && !self.awaited_markers().contains(&text) => {
                return self.flush();
            }
            State::Done => return,
            _ => {}
        }
        self.unread += text;
        loop {
            let state = std::mem::replace(&mut self.state, State::Done);
            let goes_on;
            (self.state, goes_on) = self.advance(state);
            if !goes_on {
                return;
            }
        }
    }

    fn advance(&mut self, state: State) -> Transition {
        let rules = self.rules.clone();
        match (state, &rules.calls) {
            (State::Start { may_reason }, _) => self.read_start(may_reason, &rules),
            (State::Reasoning, _) => {
                let close = rules.reasoning.map_or(&[][..], |format| &format.close);
                let (text, end) = take_until(&mut self.unread, markers(close));
                self.emit(&text, ReplyPart::Reasoning);
                match end {
                    Some(_) => (self.skip(close, State::Start { may_reason: false }), true),
                    None => (State::Reasoning, false),
                }
            }
            (State::Answer, _) => self.read_answer(&rules),
            (State::Skip(words, next), _) => match self.take_words(words, &[]) {
                Err(Miss::NotYet) => (State::Skip(words, next), false),
                _ => {
                    self.undecided = vec![(self.unread.clone(), false)];
                    (*next, true)
                }
            },
            (State::CallHead, Some(calls)) => match self.match_head(&[], &calls.format.calls, calls) {
                Ok((matched, tail)) => {
                    self.unread.drain(..matched.end);
                    self.announce(matched.function, calls);
                    let call =
                        PendingCall { tail, function: matched.function, early_arguments: String::new() };
                    (State::Arguments { call, reader: ArgumentReader::default() }, true)
                }
                Err(Miss::NotYet) => (State::CallHead, false),
                Err(Miss::Never) => (State::Done, false),
            },
            (State::Arguments { mut call, mut reader }, Some(calls)) => {
                let types = call.function.and_then(|index| calls.argument_types.get(index));
                let (json, is_whole) = reader.read(&mut self.unread, &calls.format.arguments, types);
                if call.function.is_none() {
                    call.early_arguments += &json;
                } else if !json.is_empty() {
                    self.parts.push(ReplyPart::Arguments(json));
                }
                (if is_whole { State::CallTail(call) } else { State::Arguments { call, reader } }, is_whole)
            }
            (State::CallTail(call), Some(calls)) => match self.take_words(call.tail, &calls.names) {
                Ok(matched) => {
                    if call.function.is_none() {
                        self.announce(matched.function, calls);
                        self.parts.push(ReplyPart::Arguments(call.early_arguments));
                    }
                    (State::AfterCall, true)
                }
                Err(_) => (State::CallTail(call), false),
            },
            (State::AfterCall, Some(calls)) => {
                let Some(between) = &calls.format.between else { return (State::Done, false) };
                match self.match_head(between, &calls.format.calls, calls) {
                    Ok(_) => (State::Skip(between, State::CallHead.into()), true),
                    Err(Miss::NotYet) => (State::AfterCall, false),
                    Err(Miss::Never) => (State::Done, false),
                }
            }
            _ => (State::Done, false),
        }
    }

    fn read_start(&mut self, may_reason: bool, rules: &ReplyRules) -> Transition {
        let reasoning =
            rules.reasoning.filter(|_| may_reason).map(|format| (&format.open[..], State::Reasoning));
        let prefix = rules.answer_prefix();
        let answer = (!prefix.is_empty()).then_some((prefix, State::Answer));
        for (words, next) in reasoning.into_iter().chain(answer) {
            match Matched::default().then(words, &self.unread, &[]) {
                Ok(_) => return (self.skip(words, next), true),
                Err(Miss::NotYet) => return (State::Start { may_reason }, false),
                Err(Miss::Never) => {}
            }
        }
        if let Some(calls) = rules.calls.as_ref().filter(|_| !rules.begins_with_free_text()) {
            let open = if prefix.is_empty() { &calls.format.open[..] } else { &[] };
            match self.match_head(open, &calls.format.calls, calls) {
                Ok(_) => return (self.skip(open, State::CallHead), true),
                Err(Miss::NotYet) => return (State::Start { may_reason }, false),
                Err(Miss::Never) => {}
            }
        }
        self.begin_answer();
        (std::mem::replace(&mut self.state, State::Done), false)
    }

    /// Reads the undecided pieces again, since an answer leaves out the special ones.
    fn begin_answer(&mut self) {
        self.state = State::Answer;
        self.unread.clear();
        for (text, is_special) in std::mem::take(&mut self.undecided) {
            self.take(&text, is_special);
        }
    }

    fn read_answer(&mut self, rules: &ReplyRules) -> Transition {
        let (text, marker) = take_until(&mut self.unread, Self::call_markers(rules));
        self.emit(&text, ReplyPart::Text);
        let (Some(length), Some(calls)) = (marker, &rules.calls) else { return (State::Answer, false) };
        let open = &calls.format.open;
        match self.match_head(open, &calls.format.calls[..1], calls) {
            _ if !calls.format.is_bare() => (self.skip(open, State::CallHead), true),
            Ok(_) => (self.skip(open, State::CallHead), true),
            Err(Miss::NotYet) => (State::Answer, false),
            Err(Miss::Never) => {
                let text: String = self.unread.drain(..length).collect();
                self.emit(&text, ReplyPart::Text);
                (State::Answer, true)
            }
        }
    }

    fn call_markers(rules: &ReplyRules) -> &'static [&'static str] {
        match rules.calls.as_ref().filter(|_| !rules.has_constraint).map(|calls| calls.format) {
            Some(format) if format.is_bare() => BARE_BEGINNINGS,
            Some(format) => markers(&format.open),
            None => &[],
        }
    }

    fn awaited_markers(&self) -> &'static [&'static str] {
        match (&self.state, self.rules.reasoning) {
            (State::Reasoning, Some(format)) => markers(&format.close),
            _ => Self::call_markers(&self.rules),
        }
    }

    /// Whether `lead` and a call up to its arguments come next, and the words that follow those.
    fn match_head(
        &self,
        lead: &[Word],
        forms: &'static [Vec<Word>],
        calls: &CallRules,
    ) -> Result<(Matched, &'static [Word]), Miss> {
        let start = Matched::default().then(lead, &self.unread, &[])?;
        for (head, tail) in forms.iter().map(|form| around_arguments(form)) {
            match start.clone().then(head, &self.unread, &calls.names) {
                Err(Miss::Never) => {}
                outcome => return Ok((outcome?, tail)),
            }
        }
        Err(Miss::Never)
    }

    fn take_words(&mut self, words: &[Word], names: &[String]) -> Result<Matched, Miss> {
        let matched = Matched::default().then(words, &self.unread, names)?;
        self.unread.drain(..matched.end);
        Ok(matched)
    }

    fn skip(&mut self, words: &'static [Word], next: State) -> State {
        (self.line_breaks, self.follows_marker) = (String::new(), true);
        State::Skip(words, next.into())
    }

    fn announce(&mut self, function: Option<usize>, calls: &CallRules) {
        self.parts.extend(function.map(|index| ReplyPart::Call { name: calls.names[index].clone() }));
    }

    fn emit(&mut self, text: &str, part: fn(String) -> ReplyPart) {
        let text = if self.follows_marker { text.trim_start_matches('\n') } else { text };
        let words = text.trim_end_matches('\n');
        if !words.is_empty() {
            self.follows_marker = false;
            self.parts.push(part(std::mem::take(&mut self.line_breaks) + words));
        }
        self.line_breaks += &text[words.len()..];
    }

    fn free_part(&self) -> Option<fn(String) -> ReplyPart> {
        match self.state {
            State::Reasoning => Some(ReplyPart::Reasoning),
            State::Answer => Some(ReplyPart::Text),
            _ => None,
        }
    }

    fn flush(&mut self) {
        if let Some(part) = self.free_part() {
            let held = std::mem::take(&mut self.unread);
            self.emit(&held, part);
        }
    }

    fn release_line_breaks(&mut self) {
        let part = self.free_part().filter(|_| !self.line_breaks.is_empty());
        self.parts.extend(part.map(|part| part(std::mem::take(&mut self.line_breaks))));
    }
}
