//! The pool of KV blocks. Blocks that nobody holds double as the prefix cache.

use std::collections::HashMap;
use std::ops::Range;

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

    pub fn has(&self, key: &BlockKey) -> bool {
        self.by_key.contains_key(key)
    }

    /// The longest prefix of `keys` whose last `reach` blocks are cached, which are all that later
    /// tokens read: the range of those blocks.
    pub fn find(&self, keys: &[BlockKey], reach: usize) -> Range<usize> {
        let (mut found, mut run_start) = (0..0, 0);
        for (end, key) in (1_usize..).zip(keys) {
            if !self.has(key) {
                run_start = end;
            }
            if run_start <= end.saturating_sub(reach) {
                found = end.saturating_sub(reach)..end;
            } else if reach >= keys.len() {
                break;
            }
        }
        found
    }

    /// Takes the cached blocks of `found` and `fresh` more, if that leaves `spare`.
    pub fn take_table(&mut self, found: &[BlockKey], fresh: usize, spare: usize) -> Option<Vec<BlockId>> {
        let mut table: Vec<BlockId> = found.iter().map(|key| self.by_key[key]).collect();
        let unheld = table.iter().filter(|&&id| self.blocks[id as usize].holders == 0).count();
        if unheld + fresh + spare > self.available() {
            return None;
        }
        for id in &table {
            self.cached.pop(id);
            self.blocks[*id as usize].holders += 1;
        }
        table.extend((0..fresh).map_while(|_| self.take()));
        Some(table)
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
