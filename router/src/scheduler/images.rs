//! The steps that a request spends between its admission and its first row, while its images are encoded.

use super::{Event, RequestId, Scheduler, Sequence};
use crate::types::proto::EncodedRequest;

/// While one request's images are encoded, the shards decode and resize the next one's. More would only
/// hold blocks and pixels for longer.
const MOST_ENCODING: usize = 2;

/// How a model's tokens attend to an image. The protocol documents both.
#[derive(Clone, Copy, Debug, Default)]
pub struct ImageAttention {
    pub bidirectional: bool,
    pub cross_attention: bool,
}

impl Scheduler {
    /// A tenant always has room for one, so that it does not wait for all of another's images.
    pub(super) fn has_room_to_encode(&self, sequence: &Sequence) -> bool {
        let is_anothers = |id| self.running[id].share().tenant != sequence.share().tenant;
        self.encoding.len() < MOST_ENCODING
            || !sequence.would_encode(&self.pool)
            || self.encoding.iter().all(is_anothers)
    }

    /// Encoding gets the part of the step's time that its `prompt_tokens` leave, and at least half.
    pub(super) fn add_encodings(&mut self, mut ids: Vec<RequestId>, prompt_tokens: usize) {
        self.order_by_tenant(&mut ids);
        let Some(&first) = ids.first() else { return };
        let allowed = self.prefill_budget.prompt_tokens;
        let part = (1.0 - prompt_tokens as f64 / allowed as f64).max(0.5);
        let time = self.prefill_budget.spare_time(!self.pending_rows.is_empty());
        self.pending_step.encoding_s = time.mul_f64(part).as_secs_f32();
        self.pending_step.encoding_requests = ids;
        self.charge_tenant(first, part * allowed.min(self.config.max_step_tokens) as f64);
    }

    /// The oldest request whose next row must hold a whole image, and that row's least length.
    pub(super) fn next_whole_image(&self) -> Option<(RequestId, usize)> {
        self.running.iter().find_map(|(&id, sequence)| Some((id, sequence.whole_image_ahead()?)))
    }

    /// Such an image may take the step past its aim, or it would never run while streams do.
    pub(super) fn add_whole_image(&mut self, id: RequestId, length: usize) {
        let others = self.pending_step.tokens.len();
        self.budget = self.budget.max(others + length);
        if !self.pending_step.requests.contains(&id) {
            self.add_prefill_chunk(id);
        }
    }

    pub(super) fn finish_encoding(&mut self, encoded: EncodedRequest, step_number: u64) -> Option<Event> {
        let EncodedRequest { id, failure } = encoded;
        let sequence = self.running.get_mut(&id).filter(|found| found.was_placed_by(step_number))?;
        sequence.finish_encoding();
        if !self.encoding.remove(&id) || failure.is_empty() {
            return None;
        }
        self.take_off_shards(id);
        Some(Event::Failed(failure))
    }
}
