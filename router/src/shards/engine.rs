//! The task that joins the scheduler to the shards and to the waiting requests.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::{Shards, StepStreams};
use crate::proto::{Step, StepReply, Task};
use crate::scheduler::{AdapterHandle, Config, Event, Mask, Request, RequestId, Scheduler};
use crate::telemetry::metrics::{self, StepShape};
use crate::text::Grammar;

/// How long a step is held back for token masks. Most take microseconds, and a row that misses its
/// step loses a whole turn.
const MASK_PATIENCE: Duration = Duration::from_millis(2);

#[derive(Clone)]
pub struct Engine {
    commands: mpsc::UnboundedSender<Command>,
    next_id: Arc<AtomicU64>,
}

/// Requests that were submitted together. Dropping it cancels those that have not ended.
pub struct Submission {
    engine: Engine,
    ids: Range<RequestId>,
    updates: mpsc::UnboundedReceiver<Update>,
}

pub struct Update {
    /// Which of the submission's requests this is for.
    pub index: usize,
    /// When its first row was sent.
    pub started: Instant,
    pub event: Event,
}

enum Command {
    Submit(RequestId, Box<(Request, Listener)>),
    Cancel(RequestId),
    MaskReady(RequestId, Result<(Box<Grammar>, Mask), String>),
    Install(AdapterHandle),
    Offload(AdapterHandle),
    Evict(AdapterHandle),
}

struct Listener {
    index: usize,
    updates: mpsc::UnboundedSender<Update>,
    started: Option<Instant>,
    /// Away while a mask is being computed.
    grammar: Option<Box<Grammar>>,
}

impl Engine {
    /// The task ends only with a failure, and every open submission ends with it.
    pub fn start(shards: &Shards, prefix_caching: bool) -> (Self, JoinHandle<anyhow::Error>) {
        let (sender, commands) = mpsc::unbounded_channel();
        let engine = Self { commands: sender, next_id: Arc::new(AtomicU64::new(1)) };
        let task = shards.state.task();
        let mut driver = Driver {
            scheduler: Scheduler::new(Config {
                kv_blocks: shards.plan.kv_blocks,
                block_tokens: shards.state.block_tokens as usize,
                max_step_tokens: shards.plan.max_step_tokens as usize,
                steps_in_flight: shards.state.steps_in_flight.max(1) as usize,
                prefix_caching,
                encoder: task != Task::Generate,
            }),
            task,
            streams: shards.open_streams(),
            engine: engine.clone(),
            commands,
            listeners: HashMap::new(),
            undelivered: Vec::new(),
            awaited_masks: HashSet::new(),
            mask_deadline: Instant::now(),
            in_flight: VecDeque::new(),
        };
        let failure = tokio::spawn(async move {
            loop {
                if let Err(error) = driver.turn().await {
                    return error;
                }
            }
        });
        (engine, failure)
    }

    pub fn is_running(&self) -> bool {
        !self.commands.is_closed()
    }

    pub fn submit(&self, requests: Vec<(Request, Option<Grammar>)>) -> Submission {
        let first = self.next_id.fetch_add(requests.len() as u64, Ordering::Relaxed);
        let ids = first..first + requests.len() as u64;
        let (sender, updates) = mpsc::unbounded_channel();
        for (index, (request, grammar)) in requests.into_iter().enumerate() {
            let grammar = grammar.map(Box::new);
            let listener = Listener { index, updates: sender.clone(), started: None, grammar };
            self.send(Command::Submit(first + index as u64, Box::new((request, listener))));
        }
        Submission { engine: self.clone(), ids, updates }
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

impl Submission {
    /// `None` once all the requests have ended, or the engine has stopped.
    pub async fn next(&mut self) -> Option<Update> {
        self.updates.recv().await
    }

    pub fn cancel(&self, index: usize) {
        self.engine.send(Command::Cancel(self.ids.start + index as u64));
    }
}

impl Drop for Submission {
    fn drop(&mut self) {
        for id in self.ids.clone() {
            self.engine.send(Command::Cancel(id));
        }
    }
}

struct Driver {
    scheduler: Scheduler,
    task: Task,
    streams: StepStreams,
    engine: Engine,
    commands: mpsc::UnboundedReceiver<Command>,
    listeners: HashMap<RequestId, Listener>,
    undelivered: Vec<(RequestId, Event)>,
    awaited_masks: HashSet<RequestId>,
    mask_deadline: Instant,
    in_flight: VecDeque<(Instant, StepShape)>,
}

impl Driver {
    async fn turn(&mut self) -> Result<()> {
        tokio::select! {
            biased;
            reply = self.streams.replies.recv() => self.take_reply(reply.context("the shards are gone")??)?,
            Some(command) = self.commands.recv() => self.obey(command),
            () = tokio::time::sleep_until(self.mask_deadline.into()), if !self.awaited_masks.is_empty() => {
                self.awaited_masks.clear();
            }
        }
        while let Ok(command) = self.commands.try_recv() {
            self.obey(command);
        }
        while self.awaited_masks.is_empty()
            && let Some(step) = self.scheduler.next_step()
        {
            self.send_step(step);
        }
        // The shards are idle until the step is on the wire, so it goes before any text is made.
        tokio::task::yield_now().await;
        self.deliver_events();
        metrics::observe_scheduler(&self.scheduler);
        Ok(())
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Submit(id, submitted) => {
                let (request, listener) = *submitted;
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
                    (Err(cause), Some(_)) => {
                        self.scheduler.cancel(id);
                        self.undelivered.push((id, Event::Failed(cause)));
                    }
                    (_, None) => {}
                }
            }
            Command::Install(handle) => self.scheduler.install_adapter(handle),
            Command::Offload(handle) => self.scheduler.offload_adapter(handle),
            Command::Evict(handle) => self.scheduler.evict_adapter(handle),
        }
    }

    fn send_step(&mut self, step: Step) {
        let now = Instant::now();
        for added in &step.added_requests {
            if let Some(listener) = self.listeners.get_mut(&added.id) {
                listener.started.get_or_insert(now);
            }
        }
        self.in_flight.push_back((now, StepShape::of(&step, self.task)));
        for rank in &self.streams.steps {
            // A closed stream is reported among the replies.
            let _ = rank.send(step.clone());
        }
    }

    fn take_reply(&mut self, reply: StepReply) -> Result<()> {
        if let Some((sent, shape)) = self.in_flight.pop_front() {
            metrics::observe_step(shape, sent.elapsed(), reply.failures.is_empty());
        }
        for (id, event) in self.scheduler.complete(reply)? {
            if let Event::Token { token, .. } = &event
                && !event.is_last()
            {
                self.compute_mask(id, token.id);
            }
            self.undelivered.push((id, event));
        }
        Ok(())
    }

    fn compute_mask(&mut self, id: RequestId, token: u32) {
        let Some(mut grammar) = self.listeners.get_mut(&id).and_then(|listener| listener.grammar.take())
        else {
            return;
        };
        if self.awaited_masks.is_empty() {
            self.mask_deadline = Instant::now() + MASK_PATIENCE;
        }
        self.awaited_masks.insert(id);
        let engine = self.engine.clone();
        tokio::task::spawn_blocking(move || {
            let outcome = grammar.mask_after(token).map(|mask| (grammar, mask));
            engine.send(Command::MaskReady(id, outcome));
        });
    }

    fn deliver_events(&mut self) {
        for (id, event) in self.undelivered.drain(..) {
            let Some(Listener { index, updates, started, .. }) = self.listeners.get(&id) else { continue };
            let is_last = event.is_last();
            let _ =
                updates.send(Update { index: *index, started: started.unwrap_or_else(Instant::now), event });
            if is_last {
                self.listeners.remove(&id);
            }
        }
    }
}
