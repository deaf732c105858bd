//! The task that joins the scheduler to the shards and to the waiting requests, through restarts.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::{Command, Engine, EngineOutput, Listener};
use crate::launcher;
use crate::scheduler::{Event, Scheduler};
use crate::shards::{Access, Link, LinkEvent, Permit, Phase, Shards};
use crate::telemetry::metrics::{self, StepShape};
use crate::types::options::Timeouts;
use crate::types::proto::{Step, StepReply};
use crate::types::stats::Load;
use crate::types::{AdapterHandle, RequestId};

/// How long a step is held back for token masks. Most take microseconds, and a row that misses its
/// step loses a whole turn.
const MASK_PATIENCE: Duration = Duration::from_millis(2);

pub(super) struct EngineCore {
    pub(super) scheduler: Scheduler,
    shards: Arc<Shards>,
    link: Link,
    timeouts: Timeouts,
    engine: Engine,
    commands: mpsc::UnboundedReceiver<Command>,
    pub(super) listeners: HashMap<RequestId, Listener>,
    undelivered: Vec<(RequestId, Event)>,
    /// Fewer than the blocking pool's threads, which masks must not take from other requests.
    mask_workers: Arc<Semaphore>,
    awaited_masks: HashSet<RequestId>,
    mask_deadline: Instant,
    pub(super) in_flight: VecDeque<(Instant, StepShape, Permit)>,
    last_reply: Instant,
    /// When the shards were lost, until they are back or overdue.
    lost_at: Option<Instant>,
    /// Whether the launcher has yet to hear that the last restart was of use.
    unproven: bool,
    /// Those that should be installed. After a restart, each is read again when a request needs it.
    adapters: HashSet<AdapterHandle>,
    restoring: HashSet<AdapterHandle>,
    /// While a suspect has the shards, or waits for them.
    awaited_permit: Option<BoxFuture<'static, Permit>>,
    /// Those who wait for a pause to take effect.
    pub(super) pausing: Vec<oneshot::Sender<()>>,
}

impl EngineCore {
    pub fn new(
        scheduler: Scheduler,
        shards: Arc<Shards>,
        timeouts: Timeouts,
        engine: Engine,
        commands: mpsc::UnboundedReceiver<Command>,
    ) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            scheduler,
            link: Link::open(&shards),
            awaited_permit: None,
            pausing: Vec::new(),
            shards,
            timeouts,
            engine,
            commands,
            listeners: HashMap::new(),
            undelivered: Vec::new(),
            mask_workers: Arc::new(Semaphore::new(cores.div_ceil(2))),
            awaited_masks: HashSet::new(),
            mask_deadline: Instant::now(),
            in_flight: VecDeque::new(),
            last_reply: Instant::now(),
            lost_at: None,
            unproven: false,
            adapters: HashSet::new(),
            restoring: HashSet::new(),
        }
    }

    pub async fn run_once(&mut self) -> Result<()> {
        let step_began = self.in_flight.front().map(|(sent, ..)| self.last_reply.max(*sent));
        let step_deadline = step_began.and_then(|began| began.checked_add(self.timeouts.step));
        let recovery_deadline = self.lost_at.and_then(|lost| lost.checked_add(self.timeouts.recovery));
        let mask_deadline = (!self.awaited_masks.is_empty()).then_some(self.mask_deadline);
        let mut granted = None;
        tokio::select! {
            biased;
            event = self.link.next() => match event.context("the link to the shards crashed")? {
                LinkEvent::Reply(reply) => self.take_reply(*reply),
                LinkEvent::Lost(cause) => self.lose_shards(&cause),
                LinkEvent::Restarted(epoch) => self.resume(epoch?),
            },
            () = until(step_deadline) => {
                self.lose_shards(&format!("A step has run for {:?} (--step-timeout-s).", self.timeouts.step));
            }
            () = until(recovery_deadline) => self.give_up_waiting(),
            Some(command) = self.commands.recv() => self.obey(command),
            () = until(mask_deadline) => self.awaited_masks.clear(),
            Some(permit) = OptionFuture::from(self.awaited_permit.as_mut()) => {
                (granted, self.awaited_permit) = (Some(permit), None);
            }
        }
        while let Ok(command) = self.commands.try_recv() {
            self.obey(command);
        }
        self.send_steps(granted);
        // The shards are idle until the step is on the wire, so it goes before any text is made.
        tokio::task::yield_now().await;
        self.deliver_events();
        self.engine.load.send_replace(Load {
            waiting: self.scheduler.waiting_count(),
            running: self.scheduler.running_count(),
            kv_cache_tokens: self.scheduler.kv_cache_tokens(),
            state_slots_in_use: self.scheduler.state_slots_in_use(),
            snapshots: self.scheduler.snapshot_count(),
            totals: self.scheduler.totals,
            is_paused: self.scheduler.paused_from.is_some(),
        });
        self.confirm_pause();
        Ok(())
    }

    fn obey(&mut self, command: Command) {
        match command {
            // Dropping its listener ends the request with an error.
            Command::Submit(..) if self.shards.condition().phase == Phase::Overdue => {}
            Command::Submit(id, submitted) => {
                let (request, listener) = *submitted;
                self.restore_if_lost(listener.adapter);
                self.restore_if_lost(listener.medusa);
                self.scheduler.submit(id, request);
                self.listeners.insert(id, listener);
            }
            Command::Cancel(id) => {
                self.scheduler.cancel(id);
                self.listeners.remove(&id);
            }
            Command::MaskReady(id, outcome) => {
                self.awaited_masks.remove(&id);
                match (outcome, self.listeners.get_mut(&id)) {
                    (Ok((grammar, mask)), Some(listener)) => {
                        listener.grammar = Some(grammar);
                        self.scheduler.set_mask(id, mask);
                    }
                    (Err(cause), Some(_)) => self.end(id, Event::GrammarFailed(cause)),
                    (_, None) => {}
                }
            }
            Command::Install(handle) => {
                self.adapters.insert(handle);
                if self.shards.holds(handle) {
                    self.scheduler.install_adapter(handle);
                }
            }
            Command::Offload(handle) => {
                self.adapters.remove(&handle);
                self.scheduler.offload_adapter(handle);
            }
            Command::Evict(handle) => {
                self.adapters.remove(&handle);
                self.shards.forget_adapter(handle);
                self.scheduler.evict_adapter(handle);
            }
            Command::Restored(handle, outcome) => self.take_restored(handle, outcome),
            Command::Pause(mode, done) => self.pause(mode, done),
            Command::Resume(done) => {
                self.scheduler.paused_from = None;
                self.pausing.push(done);
            }
        }
    }

    pub(super) fn end(&mut self, id: RequestId, failure: Event) {
        self.scheduler.cancel(id);
        self.undelivered.push((id, failure));
    }

    fn send_steps(&mut self, mut granted: Option<Permit>) {
        while self.link.is_open() && self.awaited_masks.is_empty() && self.awaited_permit.is_none() {
            let access = if self.scheduler.has_a_suspect_to_try() { Access::Alone } else { Access::Shared };
            let granted = granted.take().filter(|permit| Access::of(permit) == access);
            let Some(permit) = granted.or_else(|| self.shards.quarantine.try_acquire(access)) else {
                return self.awaited_permit = Some(self.shards.quarantine.acquire(access).boxed());
            };
            let Some(step) = self.scheduler.schedule() else { return };
            self.send_step(step, permit);
        }
    }

    fn send_step(&mut self, mut step: Step, permit: Permit) {
        let now = Instant::now();
        for added in &mut step.added_requests {
            if let Some(listener) = self.listeners.get(&added.id) {
                listener.start.at.get_or_init(|| now);
                listener.start.cached_tokens[listener.index].get_or_init(|| added.cached_tokens.len());
                added.traceparent = listener.traceparent.clone().unwrap_or_default();
            }
        }
        self.in_flight.push_back((now, StepShape::of(&step), permit));
        self.link.send(&step);
    }

    fn take_reply(&mut self, reply: StepReply) {
        let mut began = std::mem::replace(&mut self.last_reply, Instant::now());
        if let Some((sent, shape, _)) = self.in_flight.pop_front() {
            // A stream waits for the whole pipeline, but one stage takes its next row before the reply.
            began = if self.shards.stages() > 1 { sent } else { sent.max(began) };
            metrics::observe_step(shape, sent.elapsed(), reply.failures.is_empty());
            metrics::observe_encoding(reply.encoding_s);
        }
        let events = match self.scheduler.complete(reply, began.elapsed()) {
            Ok(events) => events,
            Err(error) => return self.lose_shards(&format!("The shards cannot be trusted: {error}.")),
        };
        if !events.is_empty() && std::mem::take(&mut self.unproven) {
            launcher::report_progress();
        }
        for (id, event) in events {
            if let Event::Token { token, .. } = &event
                && !event.is_last()
            {
                self.compute_mask(id, token.id);
            }
            self.undelivered.push((id, event));
        }
    }

    fn lose_shards(&mut self, cause: &str) {
        self.shards.set_phase(Phase::Recovering);
        self.link = Link::await_restart(&self.shards);
        self.lost_at = Some(Instant::now());
        self.in_flight.clear();
        let refused = self.scheduler.lose_shards();
        if !refused.is_empty() {
            launcher::report_progress();
        }
        launcher::report_lost_shards(self.shards.condition().epoch, cause);
        for id in refused {
            let cause = "it crashed or stalled the model three times, the last time alone";
            self.end(id, Event::Failed(cause.into()));
        }
    }

    fn give_up_waiting(&mut self) {
        tracing::error!("the shards are not back after {:?}, so requests fail", self.timeouts.recovery);
        self.shards.set_phase(Phase::Overdue);
        self.lost_at = None;
        for (id, _) in self.listeners.drain() {
            self.scheduler.cancel(id);
        }
    }

    fn resume(&mut self, epoch: u64) {
        metrics::count_restart();
        self.shards.begin_epoch(epoch);
        self.scheduler.begin_epoch(epoch);
        self.link = Link::open(&self.shards);
        (self.lost_at, self.unproven) = (None, true);
        let needed = self.listeners.values().flat_map(|listener| [listener.adapter, listener.medusa]);
        for handle in needed.collect::<Vec<_>>() {
            self.restore_if_lost(handle);
        }
    }

    fn restore_if_lost(&mut self, handle: Option<AdapterHandle>) {
        let Some(handle) = handle.filter(|&handle| !self.shards.holds(handle)) else { return };
        if self.restoring.insert(handle) {
            let (shards, engine) = (self.shards.clone(), self.engine.clone());
            tokio::spawn(async move {
                engine.send(Command::Restored(handle, shards.prepare_again(handle).await))
            });
        }
    }

    fn take_restored(&mut self, handle: AdapterHandle, outcome: Result<(), String>) {
        self.restoring.remove(&handle);
        let users = self.listeners.iter().filter(|(_, listener)| listener.adapter == Some(handle));
        let users: Vec<RequestId> = users.map(|(&id, _)| id).collect();
        match outcome {
            Err(cause) => users.into_iter().for_each(|id| {
                self.end(id, Event::Failed(format!("its adapter did not load again: {cause}")))
            }),
            // It was evicted while it was being read.
            Ok(()) if !self.shards.knows(handle) => self.scheduler.evict_adapter(handle),
            Ok(()) if !self.shards.holds(handle) => self.restore_if_lost(users.first().map(|_| handle)),
            Ok(()) if self.adapters.contains(&handle) => self.scheduler.install_adapter(handle),
            Ok(()) => {}
        }
    }

    fn compute_mask(&mut self, id: RequestId, token: u32) {
        let Some(listener) = self.listeners.get_mut(&id) else { return };
        let Some(mut grammar) = listener.grammar.take() else { return };
        if self.awaited_masks.is_empty() {
            self.mask_deadline = Instant::now() + MASK_PATIENCE;
        }
        self.awaited_masks.insert(id);
        let (engine, workers, caller) =
            (self.engine.clone(), self.mask_workers.clone(), listener.outputs.clone());
        tokio::spawn(async move {
            let _worker = workers.acquire().await;
            if caller.is_closed() {
                return;
            }
            let compute = move || grammar.mask_after(token).map(|mask| (grammar, mask));
            let outcome = tokio::task::spawn_blocking(compute).await;
            engine.send(Command::MaskReady(id, outcome.unwrap_or_else(|_| Err("llguidance crashed".into()))));
        });
    }

    fn deliver_events(&mut self) {
        for (id, event) in self.undelivered.drain(..) {
            let Some(listener) = self.listeners.get_mut(&id) else { continue };
            if matches!(event, Event::Token { .. })
                && let Some(before) = listener.last_token_at.replace(self.last_reply)
            {
                metrics::observe_token_gap(self.last_reply - before);
            }
            let is_last = event.is_last();
            let _ = listener.outputs.send(EngineOutput { index: listener.index, event });
            if is_last {
                self.listeners.remove(&id);
            }
        }
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
