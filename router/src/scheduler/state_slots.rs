//! The slots of recurrent state. Each running request holds one, and the others keep snapshots.

use lru::LruCache;

use super::blocks::BlockHash;
use crate::types::proto::StateCopy;

pub type StateSlot = u32;

/// The state after the block under whose hash it is kept.
struct Snapshot {
    slot: StateSlot,
    /// The step that saves it, until the reply shows that its row did not fail.
    unconfirmed_step: Option<u64>,
}

/// A slot may change hands while steps that use it are in flight, since steps run in order.
pub struct StatePool {
    size: usize,
    most_requests: usize,
    /// Last in, first out, so that memory which is never needed is never touched.
    blank: Vec<StateSlot>,
    /// Snapshots that more than one prompt has wanted. The others, which most prompts leave behind
    /// and few come back for, can push these out of half of the room only.
    shared: LruCache<BlockHash, Snapshot>,
    unshared: LruCache<BlockHash, Snapshot>,
}

impl StatePool {
    /// Requests leave `reserved` slots to snapshots.
    pub fn new(size: u32, reserved: u32) -> Self {
        Self {
            size: size as usize,
            most_requests: (size - reserved) as usize,
            blank: (0..size).rev().collect(),
            shared: LruCache::unbounded(),
            unshared: LruCache::unbounded(),
        }
    }

    pub fn snapshot_count(&self) -> usize {
        self.shared.len() + self.unshared.len()
    }

    /// By requests.
    pub fn in_use(&self) -> usize {
        self.size - self.blank.len() - self.snapshot_count()
    }

    pub fn has_room_for_request(&self) -> bool {
        self.in_use() < self.most_requests
    }

    pub fn has_room_for_snapshot(&self) -> bool {
        self.in_use() < self.size
    }

    pub fn can_restore(&self, hash: &BlockHash) -> bool {
        self.find(hash).is_some_and(|snapshot| snapshot.unconfirmed_step.is_none())
    }

    /// Whether it is there, or being saved.
    pub fn has_snapshot(&self, hash: &BlockHash) -> bool {
        self.find(hash).is_some()
    }

    /// A request's slot, and the copy that brings the snapshot under `hit` into it, if one is needed.
    pub fn take(&mut self, hit: Option<&BlockHash>) -> Option<(StateSlot, Option<StateCopy>)> {
        if let Some((hash, snapshot)) = hit.and_then(|hash| self.unshared.pop_entry(hash)) {
            self.shared.put(hash, snapshot);
        }
        let source = hit.and_then(|hash| self.shared.get(hash)).map(|snapshot| snapshot.slot);
        let target = self.vacate()?;
        Some((target, source.filter(|&source| source != target).map(|source| StateCopy { source, target })))
    }

    pub fn release(&mut self, slot: StateSlot) {
        self.blank.push(slot);
    }

    /// The slot that the step should copy to, unless the snapshot exists or has no room.
    pub fn begin_save(&mut self, hash: BlockHash, is_shared: bool, step_number: u64) -> Option<StateSlot> {
        if self.has_snapshot(&hash) {
            return None;
        }
        let slot = self.vacate()?;
        let snapshots = if is_shared { &mut self.shared } else { &mut self.unshared };
        snapshots.put(hash, Snapshot { slot, unconfirmed_step: Some(step_number) });
        Some(slot)
    }

    /// The snapshot may have been evicted meanwhile, and even be on its way again in a later step.
    pub fn finish_save(&mut self, hash: &BlockHash, step_number: u64, is_sound: bool) {
        let snapshots = if self.shared.contains(hash) { &mut self.shared } else { &mut self.unshared };
        let Some(snapshot) = snapshots.peek_mut(hash).filter(|it| it.unconfirmed_step == Some(step_number))
        else {
            return;
        };
        snapshot.unconfirmed_step = None;
        if !is_sound {
            self.blank.extend(snapshots.pop(hash).map(|snapshot| snapshot.slot));
        }
    }

    fn find(&self, hash: &BlockHash) -> Option<&Snapshot> {
        self.shared.peek(hash).or_else(|| self.unshared.peek(hash))
    }

    fn vacate(&mut self) -> Option<StateSlot> {
        let larger =
            if self.shared.len() > self.unshared.len() { &mut self.shared } else { &mut self.unshared };
        self.blank.pop().or_else(|| larger.pop_lru().map(|(_, snapshot)| snapshot.slot))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_is_restored_only_once_its_own_step_has_succeeded() {
        let (mut states, hash) = (StatePool::new(1, 0), blake3::hash(b"prefix"));
        states.begin_save(hash, false, 1).unwrap();
        let (evicting, _) = states.take(None).unwrap();
        states.release(evicting);
        states.begin_save(hash, false, 2).unwrap();
        states.finish_save(&hash, 1, true);
        assert!(!states.can_restore(&hash));
        states.finish_save(&hash, 2, true);
        assert!(states.can_restore(&hash));
    }
}
