//! One request's blocks in each cache group. All groups draw on one pool.

use super::blocks::{BlockHash, BlockId, BlockPool};

/// Layers that keep the same tokens, and so share a block table.
#[derive(Clone, Copy, Debug)]
pub enum CacheGroup {
    FullAttention,
    /// A token sees this many, itself included. Blocks behind them are freed.
    SlidingWindow(usize),
}

impl CacheGroup {
    /// The first block that is read by the token at `position`, or by any later one.
    fn first_needed_block(self, position: usize, block_size: usize) -> usize {
        match self {
            Self::FullAttention => 0,
            Self::SlidingWindow(window) => (position + 1).saturating_sub(window) / block_size,
        }
    }
}

pub struct BlockTable {
    groups: &'static [CacheGroup],
    block_size: usize,
    /// As the shards take it: for each block of tokens, one id for each group.
    ids: Vec<BlockId>,
    /// For each group, how many of its first blocks have left its window, and are no longer its own.
    freed: Vec<usize>,
    /// How many blocks have been offered to the prefix cache, or came from it.
    published: usize,
    /// How many blocks the shards have been told.
    sent: usize,
}

impl BlockTable {
    pub fn new(groups: &'static [CacheGroup], block_size: usize) -> Self {
        Self { groups, block_size, ids: Vec::new(), freed: vec![0; groups.len()], published: 0, sent: 0 }
    }

    fn len(&self) -> usize {
        self.ids.len() / self.groups.len().max(1)
    }

    pub fn published(&self) -> usize {
        self.published
    }

    /// Takes the cached blocks of the hit `hashes`, and fresh blocks up to `tokens`, if that leaves `spare`
    /// blocks for each group. Returns how many tokens came from the cache.
    pub fn allocate(
        &mut self,
        pool: &mut BlockPool,
        hashes: &[BlockHash],
        tokens: usize,
        spare: usize,
    ) -> Option<usize> {
        let (group_count, hit) = (self.groups.len(), hashes.len());
        let cached_tokens = hit * self.block_size;
        let firsts = self.groups.iter().map(|group| group.first_needed_block(cached_tokens, self.block_size));
        let firsts: Vec<usize> = firsts.collect();
        let entries = || (0..hit).flat_map(|index| (0..group_count).map(move |group| (index, group)));
        let is_needed = |&(index, group): &(usize, usize)| index >= firsts[group];
        let found: Vec<_> =
            entries().filter(is_needed).map(|(index, group)| (group, hashes[index])).collect();
        let fresh = (tokens.div_ceil(self.block_size) - hit) * group_count;
        let taken = pool.take_many(&found, fresh, spare * group_count)?;

        // Entries before a window are never read, but the shards want a block's id in each.
        let (filler, mut taken) = (taken[0], taken.into_iter());
        self.ids =
            entries().map(|it| is_needed(&it).then(|| taken.next()).flatten().unwrap_or(filler)).collect();
        self.ids.extend(taken);
        (self.freed, self.published) = (firsts, hit);
        Some(cached_tokens)
    }

    /// In blocks. Each group must have all that the tokens after the prefix read.
    pub fn longest_hit(
        &self,
        pool: &BlockPool,
        hashes: &[BlockHash],
        may_end_at: impl Fn(usize, &BlockHash) -> bool,
    ) -> usize {
        let (mut hit, mut run_starts) = (0, vec![0; self.groups.len()]);
        for (end, &hash) in (1_usize..).zip(hashes) {
            let mut is_usable = may_end_at(end * self.block_size, &hash);
            for (index, (group, run_start)) in self.groups.iter().zip(&mut run_starts).enumerate() {
                if !pool.has(&(index, hash)) {
                    *run_start = end;
                }
                if *run_start > group.first_needed_block(hashes.len() * self.block_size, self.block_size) {
                    return hit;
                }
                is_usable &= *run_start <= group.first_needed_block(end * self.block_size, self.block_size);
            }
            hit = if is_usable { end } else { hit };
        }
        hit
    }

    /// Takes blocks up to `tokens` while the pool has any, and returns how many tokens have one.
    pub fn grow(&mut self, pool: &mut BlockPool, tokens: usize) -> usize {
        while self.len() * self.block_size < tokens
            && let Some(ids) = pool.take_many(&[], self.groups.len(), 0)
        {
            self.ids.extend(ids);
        }
        self.len() * self.block_size
    }

    /// The ids up to `tokens` that the shards have not been told yet.
    pub fn send_up_to(&mut self, tokens: usize) -> &[BlockId] {
        let end = tokens.div_ceil(self.block_size).clamp(self.sent, self.len());
        let start = std::mem::replace(&mut self.sent, end);
        &self.ids[start * self.groups.len()..end * self.groups.len()]
    }

    /// Offers the blocks that are now full to others, and frees those that no later token reads.
    pub fn settle(&mut self, pool: &mut BlockPool, hashes: &[BlockHash], computed_tokens: usize) {
        let full = computed_tokens / self.block_size;
        for (ids, &hash) in self.ids.chunks(self.groups.len()).zip(hashes).take(full).skip(self.published) {
            ids.iter().enumerate().for_each(|(group, &id)| pool.cache_full_block(id, (group, hash)));
        }
        self.published = full;
        for (index, (group, freed)) in self.groups.iter().zip(&mut self.freed).enumerate() {
            let needed = group.first_needed_block(computed_tokens, self.block_size);
            (*freed..needed)
                .rev()
                .for_each(|block| pool.release(self.ids[block * self.groups.len() + index]));
            *freed = needed;
        }
    }

    /// Last first, so that a prefix outlives its continuations, which are useless without it.
    pub fn release(&mut self, pool: &mut BlockPool) {
        let Self { ids, freed, .. } = std::mem::replace(self, Self::new(self.groups, self.block_size));
        for (at, id) in ids.into_iter().enumerate().rev() {
            if at / freed.len() >= freed[at % freed.len()] {
                pool.release(id);
            }
        }
    }
}
