//! How many prompt tokens a step may take while streams wait for it.

use std::time::Duration;

/// Prompts must get on even where the decoding rows alone take longer than the bound.
const FEWEST_TOKENS: usize = 8;
/// Steps aim this many times below the bound, since one may take much longer than its neighbours.
const MARGIN: u32 = 3;

pub struct PrefillBudget {
    aim: Duration,
    pub prompt_tokens: usize,
}

impl PrefillBudget {
    pub fn new(bound: Duration) -> Self {
        Self { aim: bound / MARGIN, prompt_tokens: FEWEST_TOKENS }
    }

    /// All of a step's time is charged to its prompt tokens, so the allowance nears the aim from below.
    pub fn observe(&mut self, prompt_tokens: usize, took: Duration) {
        if prompt_tokens == 0 {
            return;
        }
        let fitting = (prompt_tokens as f64 * self.aim.div_duration_f64(took)) as usize;
        self.prompt_tokens = fitting.max(if took > self.aim { FEWEST_TOKENS } else { self.prompt_tokens });
    }
}
