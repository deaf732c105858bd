//! How many prompt tokens a step may take while streams wait for it.

use std::time::Duration;

/// Prompts must get on even where the decoding rows alone take longer than the bound.
const FEWEST_TOKENS: usize = 8;
/// Steps aim this many times below a stated bound, since one may take much longer than its neighbours.
const MARGIN: u32 = 3;
/// With no bound stated, steps aim at the longer of these, to stay within 0.2 s or four usual steps.
const DEFAULT_AIM: Duration = Duration::from_millis(100);
const DEFAULT_USUAL_STEPS: f64 = 2.5;
/// However large the bound, a step must end well before it would count as stalled.
const LONGEST_SPARE_TIME: Duration = Duration::from_secs(1);
/// How much of the usual step's time is the last one's.
const SMOOTHING: f64 = 0.25;

pub struct PrefillBudget {
    bound: Option<Duration>,
    /// What a step takes with hardly any prompt tokens.
    pub usual_step: Option<Duration>,
    pub prompt_tokens: usize,
}

impl PrefillBudget {
    pub fn new(bound: Option<Duration>) -> Self {
        Self { bound, usual_step: None, prompt_tokens: FEWEST_TOKENS }
    }

    /// All of a step's time is charged to its prompt tokens, so the allowance nears the aim from below.
    pub fn observe(&mut self, prompt_tokens: usize, took: Duration) {
        // Under load no step may be free of prompt tokens, and the fewest add little to one.
        if prompt_tokens <= FEWEST_TOKENS {
            let before = self.usual_step.unwrap_or(took);
            self.usual_step = Some(before.mul_f64(1.0 - SMOOTHING) + took.mul_f64(SMOOTHING));
        }
        if prompt_tokens > 0 {
            let aim = self.aim();
            let fitting = (prompt_tokens as f64 * aim.div_duration_f64(took)) as usize;
            self.prompt_tokens = fitting.max(if took > aim { FEWEST_TOKENS } else { self.prompt_tokens });
        }
    }

    /// What is left of the aim for other work, in a step with rows or without.
    pub fn spare_time(&self, has_rows: bool) -> Duration {
        let for_rows = self.usual_step.filter(|_| has_rows).unwrap_or_default();
        self.aim().saturating_sub(for_rows).min(LONGEST_SPARE_TIME)
    }

    fn aim(&self) -> Duration {
        let by_default = DEFAULT_AIM.max(self.usual_step.unwrap_or_default().mul_f64(DEFAULT_USUAL_STEPS));
        self.bound.map_or(by_default, |bound| bound / MARGIN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long steps come to take, in milliseconds, while there are always prompts to read.
    fn settled_step(usual_ms: u64, token_ms: u64) -> u64 {
        let mut budget = PrefillBudget::new(None);
        let took = |tokens: usize| usual_ms + token_ms * tokens as u64;
        budget.observe(512, Duration::from_millis(took(512)));
        for _ in 0..30 {
            budget.observe(budget.prompt_tokens, Duration::from_millis(took(budget.prompt_tokens)));
        }
        took(budget.prompt_tokens)
    }

    #[test]
    fn by_default_a_step_stays_within_a_fifth_of_a_second_or_four_usual_ones() {
        assert!((80..200).contains(&settled_step(10, 1)));
        assert!((2 * 300..4 * 300).contains(&settled_step(300, 5)));
    }
}
