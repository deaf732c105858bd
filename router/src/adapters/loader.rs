//! The task that carries out the residency's decisions.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status};

use super::files::Files;
use super::residency::{Action, AdapterUse, Budget, Residency, Ticket};
use crate::engine::Engine;
use crate::shards::Shards;
use crate::telemetry::{Span, metrics};
use crate::text::{AdapterTokenizer, TextModels};
use crate::types::AdapterHandle;
use crate::types::error::{ErrorKind, RequestError, Result};
use crate::types::proto::Head;

pub struct Loader {
    messages: mpsc::UnboundedSender<Message>,
    next_ticket: AtomicU64,
}

/// What reading an adapter showed.
pub struct Loaded {
    pub handle: AdapterHandle,
    pub invocation: Vec<u32>,
    pub text: Option<AdapterTokenizer>,
    /// Empty if it has the base model's.
    pub heads: Vec<Arc<Head>>,
    pub has_medusa: bool,
    bytes: u64,
}

/// Keeps an adapter on the shards until it is dropped.
pub struct Pin {
    pub files: Files,
    pub loaded: Arc<Loaded>,
    _claim: Claim,
}

struct Claim {
    ticket: Ticket,
    digest: String,
    messages: mpsc::UnboundedSender<Message>,
}

/// A claim that is neither granted nor refused yet.
struct Claimant {
    digest: String,
    span: Span,
    answer: oneshot::Sender<Result<Arc<Loaded>>>,
}

enum Message {
    Claim { ticket: Ticket, id: String, files: Files, permanent: bool, claimant: Claimant },
    Release { ticket: Ticket, digest: String },
    Prepared { digest: String, loaded: Result<Loaded> },
    Discard(String),
    Describe(oneshot::Sender<Vec<AdapterUse>>),
}

impl Drop for Claim {
    fn drop(&mut self) {
        let digest = std::mem::take(&mut self.digest);
        let _ = self.messages.send(Message::Release { ticket: self.ticket, digest });
    }
}

impl Loader {
    pub fn start(budget: Budget, shards: Arc<Shards>, engine: Engine, texts: Arc<TextModels>) -> Self {
        let (messages, inbox) = mpsc::unbounded_channel();
        let task = Task {
            residency: Residency::new(budget),
            claimants: BTreeMap::new(),
            tiers: HashMap::new(),
            messages: messages.clone(),
            shards,
            engine,
            texts,
            loaded: HashMap::new(),
        };
        tokio::spawn(task.run(inbox));
        Self { messages, next_ticket: AtomicU64::new(0) }
    }

    /// Waits until the adapter is installed. Dropping the future withdraws the claim.
    pub async fn pin(&self, id: &str, files: Files, permanent: bool, span: Span) -> Result<Pin> {
        let ticket = self.next_ticket.fetch_add(1, Ordering::Relaxed);
        let claim = Claim { ticket, digest: files.digest.clone(), messages: self.messages.clone() };
        let (answer, answered) = oneshot::channel();
        let claimant = Claimant { digest: files.digest.clone(), span, answer };
        let _ = self.messages.send(Message::Claim {
            ticket,
            id: id.into(),
            files: files.clone(),
            permanent,
            claimant,
        });
        let loaded =
            answered.await.map_err(|_| ErrorKind::Incomplete.because("the loader has stopped"))??;
        Ok(Pin { files, loaded, _claim: claim })
    }

    pub fn discard(&self, digest: String) {
        let _ = self.messages.send(Message::Discard(digest));
    }

    pub async fn describe(&self) -> Vec<AdapterUse> {
        let (answer, answered) = oneshot::channel();
        let _ = self.messages.send(Message::Describe(answer));
        answered.await.unwrap_or_default()
    }
}

struct Task {
    residency: Residency,
    claimants: BTreeMap<Ticket, Claimant>,
    /// Where each adapter was last put, to count what leaves a tier.
    tiers: HashMap<AdapterHandle, &'static str>,
    messages: mpsc::UnboundedSender<Message>,
    shards: Arc<Shards>,
    engine: Engine,
    texts: Arc<TextModels>,
    loaded: HashMap<AdapterHandle, Arc<Loaded>>,
}

impl Task {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        let mut deadline: Option<Instant> = None;
        loop {
            let message = match deadline {
                Some(deadline) => tokio::time::timeout_at(deadline.into(), inbox.recv()).await.ok().flatten(),
                None => inbox.recv().await,
            };
            let now = Instant::now();
            if let Some(message) = message {
                self.take(message, now);
            }
            for action in self.residency.settle(now) {
                self.perform(action);
            }
            deadline = self.residency.next_deadline(now);
        }
    }

    fn take(&mut self, message: Message, now: Instant) {
        match message {
            Message::Claim { ticket, id, files, permanent, claimant } => {
                let found = self.residency.tier_of(&files.digest).unwrap_or("nowhere");
                metrics::count_adapter_lookup(found);
                claimant.span.set("graft.adapter.found", Some(found));
                self.claimants.insert(ticket, claimant);
                self.residency.claim(ticket, id, files, permanent, now);
            }
            Message::Release { ticket, digest } => {
                self.claimants.remove(&ticket);
                self.residency.release(ticket, &digest, now);
            }
            Message::Prepared { digest, loaded } => {
                let bytes =
                    loaded.map(|loaded| self.loaded.entry(loaded.handle).or_insert(Arc::new(loaded)).bytes);
                self.residency.prepared(&digest, bytes);
            }
            Message::Discard(digest) => self.residency.discard(&digest),
            Message::Describe(answer) => _ = answer.send(self.residency.describe(now)),
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Prepare(handle, files) => {
                let (shards, texts, messages) =
                    (self.shards.clone(), self.texts.clone(), self.messages.clone());
                // Requests share one reading. It shows in the trace of the first that has one.
                let mut claimants = self.claimants.values().filter(|it| it.digest == files.digest);
                let traced = claimants.find(|claimant| claimant.span.is_recorded());
                let span = traced.map(|claimant| claimant.span.call("read adapter")).unwrap_or_default();
                tokio::spawn(async move {
                    let began = Instant::now();
                    let loaded = prepare(&shards, texts, handle, &files, &span).await;
                    metrics::observe_adapter_load(began.elapsed(), loaded.is_ok());
                    let _ = messages.send(Message::Prepared { digest: files.digest, loaded });
                });
            }
            Action::Install(handle) => {
                self.tiers.insert(handle, "device");
                self.engine.install_adapter(handle);
            }
            Action::Offload(handle) => {
                self.tiers.insert(handle, "host");
                metrics::count_adapter_eviction("device");
                self.engine.offload_adapter(handle);
            }
            Action::Evict(handle) => {
                if let Some(tier) = self.tiers.remove(&handle) {
                    metrics::count_adapter_eviction(tier);
                }
                self.loaded.remove(&handle);
                self.engine.evict_adapter(handle);
            }
            Action::Grant(ticket, handle) => self.answer(ticket, Ok(self.loaded[&handle].clone())),
            Action::Refuse(ticket, error) => self.answer(ticket, Err(error)),
        }
    }

    fn answer(&mut self, ticket: Ticket, outcome: Result<Arc<Loaded>>) {
        if let Some(claimant) = self.claimants.remove(&ticket) {
            let _ = claimant.answer.send(outcome);
        }
    }
}

async fn prepare(
    shards: &Shards,
    texts: Arc<TextModels>,
    handle: AdapterHandle,
    files: &Files,
    span: &Span,
) -> Result<Loaded> {
    let prepared = shards.prepare_adapter(handle, &files.to_request(), span).await;
    let prepared = prepared.map_err(|status| adapter_failure(status, ErrorKind::Unservable))?;
    for warning in &prepared.warnings {
        tracing::warn!(digest = files.digest, ?warning, "adapter");
    }
    let text = texts.own(prepared.text.unwrap_or_default(), prepared.vocab_size as usize);
    let text = text.map_err(|error| {
        ErrorKind::Unservable.because(format!("its text settings are not valid: {error}"))
    })?;
    Ok(Loaded {
        handle,
        invocation: prepared.invocation_tokens,
        text,
        heads: prepared.heads.into_iter().map(Arc::new).collect(),
        has_medusa: prepared.medusa_heads > 0,
        bytes: prepared.bytes,
    })
}

/// The store's and the shards' messages are written for the caller. `refusal` is what it means when
/// the fault is the caller's.
pub fn adapter_failure(status: Status, refusal: ErrorKind) -> RequestError {
    let is_refusal = matches!(status.code(), Code::InvalidArgument | Code::NotFound);
    (if is_refusal { refusal } else { ErrorKind::Generation }).because(status.message())
}
