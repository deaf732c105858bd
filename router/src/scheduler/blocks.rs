//! The pool of KV blocks. Blocks that nobody holds double as the prefix cache.

use std::collections::HashMap;

use lru::LruCache;

pub type BlockId = u32;
/// A hash of everything that decides a full block's contents.
pub type BlockKey = blake3::Hash;

#[derive(Clone, Default)]
struct Block {
    holders: u32,
    key: Option<BlockKey>,
}

pub struct BlockPool {
    blocks: Vec<Block>,
    /// Not held, and with nothing worth keeping.
    blank: Vec<BlockId>,
    /// Not held, but still found by key.
    cached: LruCache<BlockId, ()>,
    by_key: HashMap<BlockKey, BlockId>,
}

impl BlockPool {
    pub fn new(size: u32) -> Self {
        Self {
            blocks: vec![Block::default(); size as usize],
            blank: (0..size).rev().collect(),
            cached: LruCache::unbounded(),
            by_key: HashMap::new(),
        }
    }

    pub fn available(&self) -> usize {
        self.blank.len() + self.cached.len()
    }

    pub fn is_all_available(&self) -> bool {
        self.available() == self.blocks.len()
    }

    pub fn take(&mut self) -> Option<BlockId> {
        let id = self.blank.pop().or_else(|| self.cached.pop_lru().map(|(id, ())| id))?;
        let block = &mut self.blocks[id as usize];
        if let Some(key) = block.key.take() {
            self.by_key.remove(&key);
        }
        block.holders = 1;
        Some(id)
    }

    /// Takes `count` blocks if that leaves `spare`. They begin with those found for a prefix of
    /// `keys`, whose number is returned too.
    pub fn take_table(
        &mut self,
        keys: &[BlockKey],
        count: usize,
        spare: usize,
    ) -> Option<(Vec<BlockId>, usize)> {
        let mut table: Vec<BlockId> = keys.iter().map_while(|key| self.by_key.get(key).copied()).collect();
        let found = table.len();
        let already_held = table.iter().filter(|&&id| self.blocks[id as usize].holders > 0).count();
        if count - already_held + spare > self.available() {
            return None;
        }
        for id in &table {
            self.cached.pop(id);
            self.blocks[*id as usize].holders += 1;
        }
        table.extend((found..count).map_while(|_| self.take()));
        Some((table, found))
    }

    /// Offers a full block to later requests. Of two blocks with the same contents, the first stays.
    pub fn publish(&mut self, id: BlockId, key: BlockKey) {
        if *self.by_key.entry(key).or_insert(id) == id {
            self.blocks[id as usize].key = Some(key);
        }
    }

    pub fn release(&mut self, table: &[BlockId]) {
        // Last first, so that a prefix outlives its continuations, which are useless without it.
        for &id in table.iter().rev() {
            let block = &mut self.blocks[id as usize];
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            }
            if block.key.is_some() {
                self.cached.put(id, ());
            } else {
                self.blank.push(id);
            }
        }
    }
}
