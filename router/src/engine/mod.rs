//! How the rest of the router hands requests and adapters to the engine core, which runs the steps.

mod core;
mod pause;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use self::core::EngineCore;
pub use self::pause::PauseMode;
use crate::scheduler::{
    CacheGroup, Config, Event, ImageAttention, Request, RopeRegimes, Scheduler, StateConfig,
};
use crate::shards::{Phase, Shards};
use crate::telemetry::Span;
use crate::text::Grammar;
use crate::types::options::Options;
use crate::types::proto::{self};
use crate::types::stats::Load;
use crate::types::{AdapterHandle, RequestId, TokenBitmask};

/// A request may have thousands of sequences, and each of these has a span on every rank.
const MAX_TRACED_SEQUENCES: usize = 8;
/// In tokens. On a CPU, their prefill takes several times as long as a snapshot's extra step.
const MIN_SNAPSHOT_SAVING: usize = 64;

#[derive(Clone)]
pub struct Engine {
    commands: mpsc::UnboundedSender<Command>,
    next_id: Arc<AtomicU64>,
    shards: Arc<Shards>,
    load: watch::Sender<Load>,
}

/// Set by first rows only, since a request that resumes finds its own tokens in the cache.
struct Start {
    /// When the first row of a submission was sent.
    at: OnceLock<Instant>,
    /// What the prefix cache spared each of its requests.
    cached_tokens: Vec<OnceLock<usize>>,
}

/// Requests that were submitted together. Dropping it cancels those that have not ended.
pub struct Submission {
    engine: Engine,
    ids: Range<RequestId>,
    outputs: mpsc::UnboundedReceiver<EngineOutput>,
    start: Arc<Start>,
}

pub struct EngineOutput {
    /// Which of the submission's requests this is for.
    pub index: usize,
    pub event: Event,
}

enum Command {
    Submit(RequestId, Box<(Request, Listener)>),
    Cancel(RequestId),
    MaskReady(RequestId, Result<(Box<Grammar>, TokenBitmask), String>),
    Install(AdapterHandle),
    Offload(AdapterHandle),
    Evict(AdapterHandle),
    /// It was read again after a restart.
    Restored(AdapterHandle, Result<(), String>),
    Pause(PauseMode, oneshot::Sender<()>),
    Resume(oneshot::Sender<()>),
}

struct Listener {
    pub index: usize,
    pub adapter: Option<AdapterHandle>,
    pub medusa: Option<AdapterHandle>,
    pub outputs: mpsc::UnboundedSender<EngineOutput>,
    pub start: Arc<Start>,
    pub last_token_at: Option<Instant>,
    pub traceparent: Option<String>,
    /// Away while a mask is being computed.
    pub grammar: Option<Box<Grammar>>,
}

impl Engine {
    /// The task ends only with a failure that no restart of the shards can mend.
    pub fn start(shards: &Arc<Shards>, options: &Options) -> (Self, JoinHandle<anyhow::Error>) {
        let (sender, commands) = mpsc::unbounded_channel();
        let (next_id, load) = (Arc::new(AtomicU64::new(1)), watch::Sender::default());
        let engine = Self { commands: sender, next_id, shards: shards.clone(), load };
        let mut scheduler = Scheduler::new(Config {
            kv_blocks: shards.plan.kv_blocks,
            block_size: shards.state.block_size as usize,
            max_step_tokens: shards.plan.max_step_tokens as usize,
            steps_in_flight: shards.state.steps_in_flight.max(1) as usize,
            // Each rank would go on from its own sample, and unlike CPUs may sample different tokens.
            runs_ahead: shards.state.steps_in_flight <= 1 && shards.count() == 1,
            stages: shards.stages(),
            // Made once for the life of the process.
            cache_groups: shards.state.cache_groups.iter().map(cache_group).collect::<Vec<_>>().leak(),
            state: StateConfig {
                slots: shards.plan.state_slots,
                can_copy: shards.state.copies_states,
                min_snapshot_saving: MIN_SNAPSHOT_SAVING,
            },
            rope: RopeRegimes {
                fixed_until: shards.state.rope_fixed_until as usize,
                only_two: shards.state.rope_has_two_regimes,
            },
            images: shards.state.vision.as_ref().map_or_else(ImageAttention::default, |vision| {
                ImageAttention {
                    bidirectional: vision.bidirectional,
                    cross_attention: vision.cross_attention,
                }
            }),
            prefix_caching: options.prefix_caching,
            speculation: options.speculation,
            max_token_gap: options.max_token_gap,
            has_tenants: options.tenants_file.is_some(),
        });
        scheduler.begin_epoch(shards.state.epoch);
        let mut core = EngineCore::new(scheduler, shards.clone(), options.timeouts, engine.clone(), commands);
        let failure = tokio::spawn(async move {
            loop {
                if let Err(error) = core.run_once().await {
                    return error;
                }
            }
        });
        (engine, failure)
    }

    pub fn phase(&self) -> Phase {
        if self.commands.is_closed() { Phase::Overdue } else { self.shards.condition().phase }
    }

    pub fn load(&self) -> Load {
        *self.load.borrow()
    }

    pub fn submit(&self, requests: Vec<(Request, Option<Grammar>)>, span: &Span) -> Submission {
        let first = self.next_id.fetch_add(requests.len() as u64, Ordering::Relaxed);
        let ids = first..first + requests.len() as u64;
        let (sender, outputs) = mpsc::unbounded_channel();
        let group = (requests.len() > 1).then_some(ids.end);
        let start =
            Arc::new(Start { at: OnceLock::new(), cached_tokens: vec![OnceLock::new(); requests.len()] });
        let traceparent = span.traceparent();
        for (index, (mut request, grammar)) in requests.into_iter().enumerate() {
            request.group = group;
            let listener = Listener {
                index,
                adapter: request.adapter.as_ref().map(|adapter| adapter.handle),
                medusa: request.medusa,
                outputs: sender.clone(),
                start: start.clone(),
                last_token_at: None,
                traceparent: traceparent.clone().filter(|_| index < MAX_TRACED_SEQUENCES),
                grammar: grammar.map(Box::new),
            };
            self.send(Command::Submit(first + index as u64, Box::new((request, listener))));
        }
        Submission { engine: self.clone(), ids, outputs, start }
    }

    /// Returns once no step runs any more.
    pub async fn pause(&self, mode: PauseMode) {
        let (done, confirmed) = oneshot::channel();
        self.send(Command::Pause(mode, done));
        let _ = confirmed.await;
    }

    pub async fn resume(&self) {
        let (done, confirmed) = oneshot::channel();
        self.send(Command::Resume(done));
        let _ = confirmed.await;
    }

    pub fn install_adapter(&self, handle: AdapterHandle) {
        self.send(Command::Install(handle));
    }

    pub fn offload_adapter(&self, handle: AdapterHandle) {
        self.send(Command::Offload(handle));
    }

    pub fn evict_adapter(&self, handle: AdapterHandle) {
        self.send(Command::Evict(handle));
    }

    fn send(&self, command: Command) {
        // If the engine has stopped, the listener is dropped here, and that ends its submission.
        let _ = self.commands.send(command);
    }
}

fn cache_group(group: &proto::CacheGroup) -> CacheGroup {
    match group.window {
        0 => CacheGroup::FullAttention,
        window => CacheGroup::SlidingWindow(window as usize),
    }
}

impl Submission {
    /// `None` once all the requests have ended, or the shards are overdue.
    pub async fn next(&mut self) -> Option<EngineOutput> {
        self.outputs.recv().await
    }

    /// Goes on with other requests, but keeps the start of the first that ran.
    pub fn follow_with(&mut self, next: Self) {
        let earlier = std::mem::replace(self, next);
        if earlier.started_at().is_some() {
            self.start = earlier.start.clone();
        }
    }

    pub fn started_at(&self) -> Option<Instant> {
        self.start.at.get().copied()
    }

    /// Of prompts that each came as `copies` requests. What one copy computes for the others is no hit.
    pub fn cached_tokens(&self, copies: usize) -> usize {
        let prompts = self.start.cached_tokens.chunks(copies);
        prompts.filter_map(|hits| hits.iter().filter_map(OnceLock::get).min()).sum()
    }

    pub fn cancel(&self, index: usize) {
        if let Some(id) = self.ids.clone().nth(index) {
            self.engine.send(Command::Cancel(id));
        }
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        for id in self.ids.clone() {
            self.engine.send(Command::Cancel(id));
        }
    }
}
