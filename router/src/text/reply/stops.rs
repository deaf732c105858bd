//! Stop sequences apply to the answer, since callers choose them with no thought of reasoning or calls.

use std::sync::Arc;

use super::{ReplyParser, ReplyPart, ReplyRules};
use crate::text::StopMatcher;

/// A parser whose answer ends at a stop sequence.
pub struct StoppingParser {
    parser: ReplyParser,
    stops: StopMatcher,
    includes_stop: bool,
    pub stopped_at: Option<String>,
}

impl StoppingParser {
    pub fn new(rules: Arc<ReplyRules>, stops: Vec<String>, includes_stop: bool) -> Self {
        let (parser, stops) = (ReplyParser::new(rules), StopMatcher::new(stops));
        Self { parser, stops, includes_stop, stopped_at: None }
    }

    pub fn is_stop(&self, special_token: &str) -> bool {
        self.stops.is_stop(special_token)
    }

    pub fn has_whole_calls(&self) -> bool {
        self.stopped_at.is_none() && self.parser.has_whole_calls()
    }

    /// Takes a token: its text, or its name if it is special.
    pub fn push(
        &mut self,
        text: &str,
        special: Option<&str>,
        is_last: bool,
        may_stop: bool,
    ) -> Vec<ReplyPart> {
        let mut read = self.parser.push(text, false);
        read.extend(special.into_iter().flat_map(|name| self.parser.push(name, true)));
        if is_last {
            read.extend(self.parser.finish());
        }
        let mut parts = Vec::new();
        for part in read {
            match part {
                ReplyPart::Text(mut text) if may_stop => {
                    let scan = self.stops.push(&text);
                    text.truncate(scan.found.as_ref().map_or(text.len(), |found| found.end));
                    parts.push(ReplyPart::Text(if self.includes_stop { text } else { scan.cleared }));
                    if let Some(found) = scan.found {
                        self.stopped_at = Some(found.stop);
                        return parts;
                    }
                }
                other => parts.extend(self.release().into_iter().chain([other])),
            }
        }
        parts.extend(is_last.then(|| self.release()).flatten());
        parts
    }

    /// What was held back because a stop sequence could have begun there.
    fn release(&mut self) -> Option<ReplyPart> {
        Some(self.stops.finish()).filter(|held| !held.is_empty() && !self.includes_stop).map(ReplyPart::Text)
    }
}
