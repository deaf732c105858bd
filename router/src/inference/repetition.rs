//! Notices an output that goes round in circles.

use std::collections::VecDeque;

/// An output ends once a pattern of this many tokens has come `min_count` times in a row.
#[derive(Clone, Copy)]
pub struct RepetitionLimit {
    pub min_pattern_size: usize,
    pub max_pattern_size: usize,
    pub min_count: usize,
}

pub(super) struct RepetitionDetector {
    limit: RepetitionLimit,
    /// The latest first.
    recent: VecDeque<u32>,
    /// For each size from one: how many tokens in a row have equalled the one that far before them.
    matches: Vec<usize>,
}

impl RepetitionDetector {
    pub fn new(limit: RepetitionLimit) -> Self {
        Self { limit, recent: VecDeque::new(), matches: vec![0; limit.max_pattern_size] }
    }

    /// Returns whether the limit is reached.
    pub fn push(&mut self, token: u32) -> bool {
        for (matches, &earlier) in self.matches.iter_mut().zip(&self.recent) {
            *matches = if earlier == token { *matches + 1 } else { 0 };
        }
        self.recent.push_front(token);
        self.recent.truncate(self.limit.max_pattern_size);
        let RepetitionLimit { min_pattern_size, min_count, .. } = self.limit;
        (1..)
            .zip(&self.matches)
            .any(|(size, &matches)| size >= min_pattern_size && matches / size + 1 >= min_count)
    }
}
