//! The pool of KV blocks. Blocks that nobody holds double as the prefix cache.

use std::collections::HashMap;

use lru::LruCache;

pub type BlockId = u32;
/// A hash of everything that decides a full block's contents.
pub type BlockHash = blake3::Hash;
/// With the index of the cache group whose layers the block holds.
pub type GroupHash = (usize, BlockHash);

#[derive(Clone, Default)]
struct Block {
    ref_count: u32,
    hash: Option<GroupHash>,
}

pub struct BlockPool {
    blocks: Vec<Block>,
    /// Not held, and with nothing worth keeping.
    blank: Vec<BlockId>,
    /// Not held, but still found by hash.
    cached: LruCache<BlockId, ()>,
    by_hash: HashMap<GroupHash, BlockId>,
}

impl BlockPool {
    pub fn new(size: u32) -> Self {
        Self {
            blocks: vec![Block::default(); size as usize],
            blank: (0..size).rev().collect(),
            cached: LruCache::unbounded(),
            by_hash: HashMap::new(),
        }
    }

    pub fn available(&self) -> usize {
        self.blank.len() + self.cached.len()
    }

    pub fn in_use(&self) -> usize {
        self.blocks.len() - self.available()
    }

    fn take(&mut self) -> Option<BlockId> {
        let id = self.blank.pop().or_else(|| self.cached.pop_lru().map(|(id, ())| id))?;
        let block = &mut self.blocks[id as usize];
        if let Some(hash) = block.hash.take() {
            self.by_hash.remove(&hash);
        }
        block.ref_count = 1;
        Some(id)
    }

    pub fn has(&self, hash: &GroupHash) -> bool {
        self.by_hash.contains_key(hash)
    }

    /// Takes the cached blocks of `found` and then `fresh` more, if that leaves `spare`.
    pub fn take_many(&mut self, found: &[GroupHash], fresh: usize, spare: usize) -> Option<Vec<BlockId>> {
        let mut ids: Vec<BlockId> = found.iter().map(|hash| self.by_hash[hash]).collect();
        let unheld = ids.iter().filter(|&&id| self.blocks[id as usize].ref_count == 0).count();
        if unheld + fresh + spare > self.available() {
            return None;
        }
        for id in &ids {
            self.cached.pop(id);
            self.blocks[*id as usize].ref_count += 1;
        }
        ids.extend((0..fresh).map_while(|_| self.take()));
        Some(ids)
    }

    /// Offers a full block to later requests. Of two blocks with the same contents, the first stays
    /// only if it is held: otherwise it might be evicted just after this use.
    pub fn cache_full_block(&mut self, id: BlockId, hash: GroupHash) {
        if let Some(&first) = self.by_hash.get(&hash)
            && self.cached.pop(&first).is_some()
        {
            self.by_hash.remove(&hash);
            self.blocks[first as usize].hash = None;
            self.blank.push(first);
        }
        if *self.by_hash.entry(hash).or_insert(id) == id {
            self.blocks[id as usize].hash = Some(hash);
        }
    }

    pub fn release(&mut self, id: BlockId) {
        let block = &mut self.blocks[id as usize];
        block.ref_count -= 1;
        match (block.ref_count, block.hash) {
            (0, Some(_)) => drop(self.cached.put(id, ())),
            (0, None) => self.blank.push(id),
            _ => {}
        }
    }
}
