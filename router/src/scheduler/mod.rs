//! Decides what each step computes. It has no I/O and no clock: events go in, and steps come out.

mod admission;
mod block_table;
mod blocks;
mod decode;
mod fair_queue;
#[cfg(test)]
mod fake_shard;
mod images;
mod prefill_budget;
mod prompt_lookup;
mod replies;
mod request;
mod run_ahead;
mod sequence;
mod snapshots;
mod state_slots;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashSet, VecDeque};
use std::time::Duration;

pub use self::block_table::CacheGroup;
use self::blocks::BlockPool;
use self::fair_queue::FairQueue;
pub use self::fair_queue::Share;
pub use self::images::ImageAttention;
use self::prefill_budget::PrefillBudget;
pub use self::request::{Event, InstalledAdapter, Request, TokenLogprobs};
use self::sequence::{Row, Sequence};
use self::state_slots::StatePool;
use crate::types::options::Speculation;
use crate::types::proto::Step;
use crate::types::stats::Totals;
use crate::types::{AdapterHandle, RequestId, TokenBitmask};

/// One state slot in this many is for snapshots alone, or a full server would lose its prefix cache.
const SLOTS_PER_RESERVED: u32 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// For each cache group. The pool has them all, and any group may take more than its share.
    pub kv_blocks: u32,
    pub block_size: usize,
    pub max_step_tokens: usize,
    pub steps_in_flight: usize,
    /// Whether a short decode step may follow the only one in flight at once.
    pub runs_ahead: bool,
    /// Of the pipeline. With several, the first never learns a token but from the router.
    pub stages: usize,
    pub cache_groups: &'static [CacheGroup],
    pub state: StateConfig,
    pub rope: RopeRegimes,
    pub images: ImageAttention,
    pub prefix_caching: bool,
    pub speculation: Speculation,
    /// The longest that a step should take while streams wait for it, if it is not the default.
    pub max_token_gap: Option<Duration>,
    /// Then steps stay short even while no stream waits, since a tenant's request may come at any time.
    pub has_tenants: bool,
}

impl Config {
    /// Without one, as in an encoder, a prompt cannot be cut into chunks.
    fn has_kv_cache(&self) -> bool {
        !self.cache_groups.is_empty()
    }

    fn new_pool(&self) -> BlockPool {
        BlockPool::new(self.kv_blocks * self.cache_groups.len() as u32)
    }

    fn is_recurrent(&self) -> bool {
        self.state.slots > 0
    }

    /// Whether one request can go on from tokens that another has computed.
    fn can_share_prefixes(&self) -> bool {
        self.has_kv_cache() && (self.state.can_copy || !self.is_recurrent())
    }

    fn new_state_pool(&self) -> Option<StatePool> {
        let keeps_snapshots = self.prefix_caching && self.state.can_copy;
        let reserved = if keeps_snapshots { self.state.slots / SLOTS_PER_RESERVED } else { 0 };
        self.is_recurrent().then(|| StatePool::new(self.state.slots, reserved))
    }
}

/// What recurrent layers keep in place of blocks.
#[derive(Clone, Copy, Debug)]
pub struct StateConfig {
    /// Zero if the model has no such layers.
    pub slots: u32,
    /// Whether the shards can copy one slot to another, as snapshots need.
    pub can_copy: bool,
    /// A snapshot costs a copy, and often a step. It is taken only if it would spare this many tokens.
    pub min_snapshot_saving: usize,
}

/// How a prompt's length changes the keys of all its tokens, as it does under dynamic RoPE and LongRoPE.
#[derive(Clone, Copy, Debug)]
pub struct RopeRegimes {
    /// The longest prompt whose length has no effect, or zero for any.
    pub fixed_until: usize,
    /// Whether all longer prompts act alike.
    pub only_two: bool,
}

impl RopeRegimes {
    /// Prompts may share blocks only if this is the same for them.
    fn of(self, prompt_length: usize) -> usize {
        if self.fixed_until == 0 || prompt_length <= self.fixed_until {
            0
        } else if self.only_two {
            1
        } else {
            prompt_length
        }
    }
}

struct SentStep {
    number: u64,
    rows: Vec<Row>,
    encoding: Vec<RequestId>,
    /// Unset if the streams sat it out, so that its time says nothing about other steps.
    prompt_tokens: Option<usize>,
}

pub struct Scheduler {
    pub totals: Totals,
    config: Config,
    pool: BlockPool,
    states: Option<StatePool>,
    waiting: BTreeMap<RequestId, Sequence>,
    running: BTreeMap<RequestId, Sequence>,
    /// Those running requests whose images are not yet encoded.
    encoding: BTreeSet<RequestId>,
    installed: HashSet<AdapterHandle>,
    suspects: BTreeSet<RequestId>,
    /// Whether the request that was next in line last found no room.
    short_of_memory: bool,
    /// Where the round of whole prompts goes on.
    next_in_round: RequestId,
    /// The next step, which gathers changes until it is sent.
    pending_step: Step,
    pending_rows: Vec<Row>,
    /// The most tokens that the next step may take.
    budget: usize,
    prefill_budget: PrefillBudget,
    fair_queue: FairQueue,
    /// While the server is paused, requests from this one on wait. At zero, those that run stand still too.
    pub paused_from: Option<RequestId>,
    in_flight: VecDeque<SentStep>,
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        Self {
            totals: Totals::default(),
            config,
            pool: config.new_pool(),
            states: config.new_state_pool(),
            waiting: BTreeMap::new(),
            running: BTreeMap::new(),
            encoding: BTreeSet::new(),
            installed: HashSet::new(),
            suspects: BTreeSet::new(),
            short_of_memory: false,
            next_in_round: 0,
            pending_step: Step::default(),
            pending_rows: Vec::new(),
            budget: config.max_step_tokens,
            prefill_budget: PrefillBudget::new(config.max_token_gap),
            fair_queue: FairQueue::default(),
            paused_from: None,
            in_flight: VecDeque::new(),
        }
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.len()
    }

    pub fn running_count(&self) -> usize {
        self.running.len()
    }

    /// The part of the pool that is in use, as tokens that every layer holds.
    pub fn kv_cache_tokens(&self) -> usize {
        self.pool.in_use() * self.config.block_size / self.config.cache_groups.len().max(1)
    }

    pub fn state_slots_in_use(&self) -> usize {
        self.states.as_ref().map_or(0, StatePool::in_use)
    }

    pub fn snapshot_count(&self) -> usize {
        self.states.as_ref().map_or(0, StatePool::snapshot_count)
    }

    /// It waits until its adapter is installed, which must then stay until the request ends.
    pub fn submit(&mut self, id: RequestId, request: Request) {
        self.forgive_if_idle();
        self.waiting.insert(id, Sequence::new(id, request, self.config));
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.remove(&id);
        self.take_off_shards(id);
    }

    pub fn set_mask(&mut self, id: RequestId, mask: TokenBitmask) {
        if let Some(sequence) = self.running.get_mut(&id).or(self.waiting.get_mut(&id)) {
            sequence.mask = Some(mask);
        }
    }

    pub fn install_adapter(&mut self, handle: AdapterHandle) {
        self.installed.insert(handle);
        self.pending_step.installed_adapters.push(handle);
    }

    pub fn offload_adapter(&mut self, handle: AdapterHandle) {
        self.withdraw_installation(handle);
        self.pending_step.offloaded_adapters.push(handle);
    }

    pub fn evict_adapter(&mut self, handle: AdapterHandle) {
        self.withdraw_installation(handle);
        self.pending_step.evicted_adapters.push(handle);
    }

    /// A step installs last, which would undo a later decision.
    fn withdraw_installation(&mut self, handle: AdapterHandle) {
        self.installed.remove(&handle);
        self.pending_step.installed_adapters.retain(|&installed| installed != handle);
    }

    /// Forgets all that the shards held: requests go on from their tokens, and adapters must be
    /// installed again. Returns the requests that are to blame, for the caller to cancel.
    pub fn lose_shards(&mut self) -> Vec<RequestId> {
        let requests_of = |step: SentStep| step.rows.into_iter().map(|row| row.request).chain(step.encoding);
        let present: BTreeSet<_> = self.in_flight.drain(..).flat_map(requests_of).collect();
        self.encoding.clear();
        for (id, mut sequence) in std::mem::take(&mut self.running) {
            sequence.release_cache(&mut self.pool, self.states.as_mut());
            self.waiting.insert(id, sequence);
        }
        (self.pool, self.states) = (self.config.new_pool(), self.config.new_state_pool());
        self.pending_step = Step { number: self.pending_step.number, ..Step::default() };
        self.installed.clear();
        let mut culprits = Vec::new();
        for id in present {
            let Some(sequence) = self.waiting.get_mut(&id) else { continue };
            culprits.extend(sequence.is_suspect().then_some(id));
            sequence.note_crash();
            self.suspects.extend(sequence.is_suspect().then_some(id));
        }
        culprits
    }

    pub fn begin_epoch(&mut self, epoch: u64) {
        self.pending_step.epoch = epoch;
    }

    /// The step to send now, if there is anything to do and room for another in flight.
    pub fn schedule(&mut self) -> Option<Step> {
        if !self.has_room_in_flight() {
            return None;
        }
        self.budget = self.config.max_step_tokens;
        let prompt_tokens = self.add_rows();
        self.charge_tenants();
        self.add_proposals();
        self.save_snapshots();
        let Step {
            requests, dropped_requests, evicted_adapters, offloaded_adapters, installed_adapters, ..
        } = &self.pending_step;
        let changes = [requests, dropped_requests, evicted_adapters, offloaded_adapters, installed_adapters];
        if changes.iter().all(|ids| ids.is_empty())
            && self.pending_step.added_requests.is_empty()
            && self.pending_step.encoding_requests.is_empty()
        {
            return None;
        }
        let next =
            Step { epoch: self.pending_step.epoch, number: self.pending_step.number + 1, ..Step::default() };
        self.in_flight.push_back(SentStep {
            number: self.pending_step.number,
            rows: std::mem::take(&mut self.pending_rows),
            encoding: self.pending_step.encoding_requests.clone(),
            prompt_tokens,
        });
        Some(std::mem::replace(&mut self.pending_step, next))
    }

    /// Returns how many of their tokens are from prompts, unless the step is one tenant's alone.
    fn add_rows(&mut self) -> Option<usize> {
        let mut decode_tokens = 0;
        if self.paused_from == Some(0) {
            return None;
        } else if let Some(id) = self.next_suspect() {
            self.try_suspect(id);
        } else if !self.config.has_kv_cache() {
            self.take_turns(|scheduler, _| scheduler.admit_whole_prompts());
        } else if self.add_exclusive_rows() {
            return None;
        } else {
            decode_tokens = self.add_shared_rows();
        }
        Some(self.pending_step.tokens.len() - decode_tokens)
    }

    /// The usual step: streams, then prompts, then images to encode. Returns the streams' tokens.
    fn add_shared_rows(&mut self) -> usize {
        let whole_image = self.next_whole_image();
        self.budget = self.config.max_step_tokens - whole_image.map_or(0, |(_, length)| length);
        self.add_decode_rows(0, RequestId::MAX);
        let decode_tokens = self.pending_step.tokens.len();
        self.budget = self.config.max_step_tokens;
        if self.config.has_tenants || self.running.values().any(Sequence::is_decoding) {
            let sharers = if self.encoding.is_empty() { 1 } else { 2 };
            let prompt_tokens = self.prefill_budget.prompt_tokens / sharers;
            self.budget = self.budget.min(decode_tokens.saturating_add(prompt_tokens));
        }
        if let Some((id, length)) = whole_image {
            self.add_whole_image(id, length);
        }
        self.take_turns(Self::add_prompts);
        let prompt_tokens = self.pending_step.tokens.len() - decode_tokens;
        self.add_encodings(self.encoding.iter().copied().collect(), prompt_tokens);
        decode_tokens
    }

    fn add_prompts(&mut self, only_begun: bool) {
        let partial_prefills = self.partial_prefills();
        if !only_begun {
            self.admit_short_prompts();
        }
        partial_prefills.into_iter().for_each(|id| self.add_prefill_chunk(id));
        if !only_begun {
            self.admit_in_turn();
        }
    }

    fn budget_left(&self) -> usize {
        self.budget - self.pending_step.tokens.len()
    }

    fn partial_prefills(&self) -> Vec<RequestId> {
        let own = self.running.iter().filter(|(_, it)| it.is_prefilling() && self.fair_queue.is_turn_of(it));
        own.map(|(&id, _)| id).filter(|id| !self.pending_step.requests.contains(id)).collect()
    }

    fn add_prefill_chunk(&mut self, id: RequestId) {
        let budget = self.budget_left();
        let Some(sequence) = self.running.get(&id).filter(|it| !it.is_encoding()) else { return };
        let unsent = sequence.num_unscheduled_tokens();
        let length = budget.min(unsent.saturating_sub(usize::from(!sequence.may_run_last_token())));
        let length = sequence.cut_before_image(length);
        if length == 0 {
            return;
        }
        let (length, snapshot) = self.cut_at_snapshot(id, length);
        if let Some(sequence) = self.running.get_mut(&id) {
            self.pending_rows.push(Row { snapshot, ..sequence.write_row(&mut self.pending_step, length) });
        }
    }

    fn preempt(&mut self, id: RequestId) {
        if let Some(sequence) = self.take_off_shards(id) {
            self.totals.preemptions += 1;
            self.waiting.insert(id, sequence);
        }
    }

    fn take_off_shards(&mut self, id: RequestId) -> Option<Sequence> {
        let mut sequence = self.running.remove(&id)?;
        sequence.release_cache(&mut self.pool, self.states.as_mut());
        self.encoding.remove(&id);
        // A step drops before it adds, so one that it adds with no row is left out instead.
        match self.pending_step.added_requests.iter().position(|added| added.id == id) {
            Some(index) => _ = self.pending_step.added_requests.remove(index),
            None => self.pending_step.dropped_requests.push(id),
        }
        Some(sequence)
    }
}
