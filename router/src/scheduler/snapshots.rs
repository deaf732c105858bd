//! Where a prompt's recurrent state is saved. It cannot be cut back to a shorter prefix, so a chunk
//! must end wherever another prompt is to go on from.

use super::blocks::BlockHash;
use super::state_slots::StateSlot;
use super::{RequestId, Scheduler, Sequence};
use crate::types::proto::StateCopy;

/// A chunk's own end is saved only this many times in a prompt, and this many times less often than
/// a branch point may be. Otherwise one long prompt would evict every other snapshot.
const CHUNK_END_RARITY: usize = 4;

/// A running request's recurrent state. Positions are in blocks.
#[derive(Clone, Copy)]
pub struct HeldState {
    pub slot: StateSlot,
    /// Where it parts from the prompts whose blocks were cached when it was admitted.
    branch_point: usize,
    /// The one that it started from, or the last that it has reached.
    last_snapshot: usize,
    /// As planned for its last chunk, which may not have got that far.
    next_snapshot: Option<SnapshotPoint>,
}

#[derive(Clone, Copy)]
pub struct SnapshotPoint {
    blocks: usize,
    pub hash: BlockHash,
    /// Whether another prompt is known to have this prefix.
    is_shared: bool,
}

impl Scheduler {
    /// Gives a waiting request its blocks and any state slot, from the longest prefix that has both.
    pub(super) fn take_cache(&mut self, id: RequestId, spare: usize) -> bool {
        let Some(sequence) = self.waiting.get_mut(&id) else { return false };
        let cached_blocks = sequence.longest_hit(&self.pool, |_| true);
        let Some(states) = &mut self.states else {
            return sequence.take_blocks(&mut self.pool, cached_blocks, spare);
        };
        let hit = sequence.longest_hit(&self.pool, |hash| states.can_restore(hash));
        if !states.has_room_for_request() || !sequence.take_blocks(&mut self.pool, hit, spare) {
            return false;
        }
        let (slot, restore) = states.take(sequence.block_hashes()[..hit].last()).expect("it had room");
        self.totals.restored_snapshots += u64::from(hit > 0);
        self.pending_step.restored_states.extend(restore);
        sequence.state =
            Some(HeldState { slot, branch_point: cached_blocks, last_snapshot: hit, next_snapshot: None });
        true
    }

    /// Shortens a chunk so that it ends at the next snapshot, if that is within it.
    pub(super) fn cut_at_snapshot(&mut self, id: RequestId, length: usize) -> (usize, Option<SnapshotPoint>) {
        let Some(state) = self.running[&id].state else { return (length, None) };
        let start = self.running[&id].num_scheduled_tokens();
        let next_snapshot = self.next_snapshot(&self.running[&id], state, start + length);
        let end_of = |point: &SnapshotPoint| point.blocks * self.config.block_size;
        let reached = next_snapshot.filter(|point| end_of(point) <= start + length);
        let last_snapshot = reached.map_or(state.last_snapshot, |point| point.blocks);
        if let Some(sequence) = self.running.get_mut(&id) {
            sequence.state = Some(HeldState { last_snapshot, next_snapshot, ..state });
        }
        (reached.map_or(length, |point| end_of(&point) - start), reached)
    }

    fn next_snapshot(&self, sequence: &Sequence, state: HeldState, end: usize) -> Option<SnapshotPoint> {
        let states = self.states.as_ref().filter(|states| states.has_room_for_snapshot())?;
        let (block_size, min_saving) = (self.config.block_size, self.config.state.min_snapshot_saving);
        let (hashes, prompt_length) = (sequence.block_hashes(), sequence.prompt_length());
        let saving = |blocks: usize| blocks.saturating_sub(state.last_snapshot) * block_size;
        // Each is a position, the tokens that a snapshot there would spare, and whether it is shared.
        let mut candidates = vec![(state.branch_point, saving(state.branch_point), true)];

        let next_block = (state.last_snapshot, *hashes.get(state.last_snapshot)?);
        let followers = self.waiting.values().filter(|other| other.could_reuse(&next_block));
        let mut branch_points: Vec<_> = followers.map(|other| other.blocks_shared_with(hashes)).collect();
        branch_points.sort_unstable();
        let sharers = branch_points.into_iter().rev().zip(1..);
        candidates.extend(sharers.map(|(blocks, count)| (blocks, saving(blocks) * count, true)));

        if self.config.prefix_caching && sequence.may_be_continued() {
            // A chat's next turn lacks the last few tokens, if they open an empty block of reasoning.
            let last_block = prompt_length.saturating_sub(block_size.div_ceil(2)) / block_size;
            candidates.push((last_block, saving(last_block), false));
            let (chunk_end, spacing) = (end / block_size, prompt_length / CHUNK_END_RARITY);
            if end < prompt_length && saving(chunk_end) >= spacing {
                candidates.push((chunk_end, saving(chunk_end) / CHUNK_END_RARITY, false));
            }
        }
        let is_ahead = |blocks: usize| blocks * block_size > sequence.num_scheduled_tokens();
        candidates
            .into_iter()
            .filter(|&(blocks, saving, _)| is_ahead(blocks) && saving >= min_saving)
            .filter(|&(blocks, ..)| sequence.image_cut_at(blocks * block_size).is_none())
            .filter_map(|(blocks, _, is_shared)| {
                Some(SnapshotPoint { blocks, hash: *hashes.get(blocks - 1)?, is_shared })
            })
            .filter(|point| !states.has_snapshot(&point.hash))
            .min_by_key(|point| (point.blocks, !point.is_shared))
    }

    /// Once the step's requests have their slots, so that none of them waits for a snapshot's.
    pub(super) fn save_snapshots(&mut self) {
        let Some(states) = &mut self.states else { return };
        for row in &mut self.pending_rows {
            if let Some(point) = row.snapshot.take()
                && let Some(state) = self.running[&row.request].state
                && let Some(target) = states.begin_save(point.hash, point.is_shared, self.pending_step.number)
            {
                self.pending_step.saved_states.push(StateCopy { source: state.slot, target });
                self.totals.saved_snapshots += 1;
                row.snapshot = Some(point);
            }
        }
    }

    /// The index and hash of each block after which a snapshot is planned, or being saved.
    pub(super) fn coming_snapshots(&self) -> impl Iterator<Item = (usize, BlockHash)> {
        let planned = self.running.values().filter_map(|sequence| {
            let point = sequence.state?.next_snapshot?;
            (point.blocks * self.config.block_size > sequence.num_scheduled_tokens()).then_some(point)
        });
        let rows = self.in_flight.iter().flat_map(|step| &step.rows).chain(&self.pending_rows);
        planned.chain(rows.filter_map(|row| row.snapshot)).map(|point| (point.blocks - 1, point.hash))
    }
}
