//! The task that carries out the residency's decisions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use tokio::sync::{mpsc, oneshot};
use tonic::{Code, Status};

use super::residency::{Action, Budget, Residency, Ticket};
use crate::error::{ErrorKind, RequestError, Result};
use crate::proto::StoredAdapter;
use crate::scheduler::{AdapterHandle, InstalledAdapter};
use crate::shards::{Engine, Shards};

pub struct Loader {
    messages: mpsc::UnboundedSender<Message>,
    next_ticket: AtomicU64,
}

/// Keeps an adapter on the shards until it is dropped.
pub struct Pin {
    pub adapter: InstalledAdapter,
    _claim: Claim,
}

struct Claim {
    ticket: Ticket,
    digest: String,
    messages: mpsc::UnboundedSender<Message>,
}

enum Message {
    Claim {
        ticket: Ticket,
        stored: StoredAdapter,
        permanent: bool,
        answer: oneshot::Sender<Result<AdapterHandle>>,
    },
    Release {
        ticket: Ticket,
        digest: String,
    },
    Prepared {
        digest: String,
        bytes: Result<u64>,
    },
}

impl Drop for Claim {
    fn drop(&mut self) {
        let digest = std::mem::take(&mut self.digest);
        let _ = self.messages.send(Message::Release { ticket: self.ticket, digest });
    }
}

impl Loader {
    pub fn start(budget: Budget, shards: Arc<Shards>, engine: Engine) -> Self {
        let (messages, inbox) = mpsc::unbounded_channel();
        let task = Task {
            residency: Residency::new(budget),
            answers: HashMap::new(),
            messages: messages.clone(),
            shards,
            engine,
        };
        tokio::spawn(task.run(inbox));
        Self { messages, next_ticket: AtomicU64::new(0) }
    }

    /// Waits until the adapter is installed. Dropping the future withdraws the claim.
    pub async fn pin(&self, stored: StoredAdapter, permanent: bool) -> Result<Pin> {
        let ticket = self.next_ticket.fetch_add(1, Ordering::Relaxed);
        let digest = stored.digest.clone();
        let claim = Claim { ticket, digest: digest.clone(), messages: self.messages.clone() };
        let (answer, answered) = oneshot::channel();
        let _ = self.messages.send(Message::Claim { ticket, stored, permanent, answer });
        let handle =
            answered.await.map_err(|_| ErrorKind::Incomplete.because("the loader has stopped"))??;
        Ok(Pin { adapter: InstalledAdapter { handle, digest }, _claim: claim })
    }
}

struct Task {
    residency: Residency,
    answers: HashMap<Ticket, oneshot::Sender<Result<AdapterHandle>>>,
    messages: mpsc::UnboundedSender<Message>,
    shards: Arc<Shards>,
    engine: Engine,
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
            Message::Claim { ticket, stored, permanent, answer } => {
                self.answers.insert(ticket, answer);
                self.residency.claim(ticket, stored, permanent, now);
            }
            Message::Release { ticket, digest } => {
                self.answers.remove(&ticket);
                self.residency.release(ticket, &digest, now);
            }
            Message::Prepared { digest, bytes } => self.residency.prepared(&digest, bytes),
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Prepare(handle, stored) => {
                let (shards, messages) = (self.shards.clone(), self.messages.clone());
                tokio::spawn(async move {
                    let bytes = prepare(&shards, handle, &stored).await;
                    let _ = messages.send(Message::Prepared { digest: stored.digest, bytes });
                });
            }
            Action::Install(handle) => self.engine.install_adapter(handle),
            Action::Evict(handle) => self.engine.evict_adapter(handle),
            Action::Grant(ticket, handle) => self.answer(ticket, Ok(handle)),
            Action::Refuse(ticket, error) => self.answer(ticket, Err(error)),
        }
    }

    fn answer(&mut self, ticket: Ticket, outcome: Result<AdapterHandle>) {
        if let Some(answer) = self.answers.remove(&ticket) {
            let _ = answer.send(outcome);
        }
    }
}

async fn prepare(shards: &Shards, handle: AdapterHandle, stored: &StoredAdapter) -> Result<u64> {
    let prepared = shards.prepare_adapter(handle, &stored.folder).await;
    let prepared = prepared.map_err(|status| adapter_failure(status, ErrorKind::Unservable))?;
    for warning in &prepared.warnings {
        tracing::warn!(digest = stored.digest, ?warning, "adapter");
    }
    Ok(prepared.bytes)
}

/// The store's and the shards' messages are written for the caller. `refusal` is what it means when
/// the fault is the caller's.
pub fn adapter_failure(status: Status, refusal: ErrorKind) -> RequestError {
    let is_refusal = matches!(status.code(), Code::InvalidArgument | Code::NotFound);
    (if is_refusal { refusal } else { ErrorKind::Generation }).because(status.message())
}
