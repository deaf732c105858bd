//! The pool of KV blocks. Blocks that nobody holds double as the prefix cache.

use std::collections::HashMap;
use std::ops::Range;

use lru::LruCache;

pub type BlockId = u32;
/// A hash of everything that decides a full block's contents.
pub type BlockHash = blake3::Hash;

#[derive(Clone, Default)]
struct Block {
    ref_count: u32,
    hash: Option<BlockHash>,
}

pub struct BlockPool {
    blocks: Vec<Block>,
    /// Not held, and with nothing worth keeping.
    blank: Vec<BlockId>,
    /// Not held, but still found by hash.
    cached: LruCache<BlockId, ()>,
    by_hash: HashMap<BlockHash, BlockId>,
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

    pub fn is_all_available(&self) -> bool {
        self.available() == self.blocks.len()
    }

    pub fn take(&mut self) -> Option<BlockId> {
        let id = self.blank.pop().or_else(|| self.cached.pop_lru().map(|(id, ())| id))?;
        let block = &mut self.blocks[id as usize];
        if let Some(hash) = block.hash.take() {
            self.by_hash.remove(&hash);
        }
        block.ref_count = 1;
        Some(id)
    }

    pub fn has(&self, hash: &BlockHash) -> bool {
        self.by_hash.contains_key(hash)
    }

    /// The longest prefix of `block_hashes` whose last `reach` blocks are cached, which are all that later
    /// tokens read: the range of those blocks.
    pub fn find(&self, block_hashes: &[BlockHash], reach: usize) -> Range<usize> {
        let (mut found, mut run_start) = (0..0, 0);
        for (end, hash) in (1_usize..).zip(block_hashes) {
            if !self.has(hash) {
                run_start = end;
            }
            if run_start <= end.saturating_sub(reach) {
                found = end.saturating_sub(reach)..end;
            } else if reach >= block_hashes.len() {
                break;
            }
        }
        found
    }

    /// Takes the cached blocks of `found` and `fresh` more, if that leaves `spare`.
    pub fn take_table(&mut self, found: &[BlockHash], fresh: usize, spare: usize) -> Option<Vec<BlockId>> {
        let mut table: Vec<BlockId> = found.iter().map(|hash| self.by_hash[hash]).collect();
        let unheld = table.iter().filter(|&&id| self.blocks[id as usize].ref_count == 0).count();
        if unheld + fresh + spare > self.available() {
            return None;
        }
        for id in &table {
            self.cached.pop(id);
            self.blocks[*id as usize].ref_count += 1;
        }
        table.extend((0..fresh).map_while(|_| self.take()));
        Some(table)
    }

    /// Offers a full block to later requests. Of two blocks with the same contents, the first stays.
    pub fn publish(&mut self, id: BlockId, hash: BlockHash) {
        if *self.by_hash.entry(hash).or_insert(id) == id {
            self.blocks[id as usize].hash = Some(hash);
        }
    }

    pub fn release(&mut self, table: &[BlockId]) {
        // Last first, so that a prefix outlives its continuations, which are useless without it.
        for &id in table.iter().rev() {
            let block = &mut self.blocks[id as usize];
            block.ref_count -= 1;
            if block.ref_count > 0 {
                continue;
            }
            if block.hash.is_some() {
                self.cached.put(id, ());
            } else {
                self.blank.push(id);
            }
        }
    }
}
