//! Finds stop sequences in a text that arrives in pieces, wherever the pieces are cut.

#[derive(Clone)]
pub struct StopMatcher {
    stops: Vec<String>,
    /// The end of the text so far, while it could be the start of a stop sequence.
    held: String,
}

pub struct Scan {
    /// Text that is now known to come before any stop sequence.
    pub cleared: String,
    pub found: Option<Found>,
}

pub struct Found {
    /// Where it ends in the latest piece.
    pub end: usize,
    pub stop: String,
}

impl StopMatcher {
    /// No stop sequence may be empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
    }

    /// The stop sequence that ends first wins, and of those the longest.
    pub fn push(&mut self, piece: &str) -> Scan {
        let held_before = self.held.len();
        let mut text = std::mem::take(&mut self.held) + piece;
        let matches = self.stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at)));
        if let Some((end, start)) = matches.min() {
            let found = Found { end: end - held_before, stop: text[start..end].into() };
            text.truncate(start);
            return Scan { cleared: text, found: Some(found) };
        }
        let could_start_a_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[at..]));
        if let Some(at) = text.char_indices().map(|(at, _)| at).find(could_start_a_stop) {
            self.held = text.split_off(at);
        }
        Scan { cleared: text, found: None }
    }

    pub fn is_stop(&self, text: &str) -> bool {
        self.stops.iter().any(|stop| stop == text)
    }

    /// The text that was held back, for when the output ends without a stop sequence.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_first_stop_is_found_however_the_text_is_cut(
            stops in vec("[abé]{1,4}", 0..4),
            pieces in vec("[abé]{0,4}", 0..10),
        ) {
            let whole = pieces.concat();
            let first_end = (0..=whole.len())
                .filter_map(|end| whole.get(..end))
                .find(|prefix| stops.iter().any(|stop| prefix.ends_with(stop)));

            let mut matcher = StopMatcher::new(stops.clone());
            let (mut cleared, mut seen) = (String::new(), String::new());
            for piece in &pieces {
                let scan = matcher.push(piece);
                cleared += &scan.cleared;
                if let Some(found) = scan.found {
                    prop_assert_eq!(Some(&*(seen + &piece[..found.end])), first_end);
                    let stop = first_end.and_then(|text| text.strip_prefix(&cleared));
                    prop_assert!(stops.iter().any(|each| Some(each.as_str()) == stop));
                    return Ok(());
                }
                seen += piece;
            }
            prop_assert_eq!(first_end, None);
            prop_assert_eq!(cleared + &matcher.finish(), whole);
        }
    }
}
