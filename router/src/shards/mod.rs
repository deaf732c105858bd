//! The connections to the shards, which act as one.

mod link;
mod quarantine;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::join_all;
use tokio::sync::watch;
use tonic::Status;
use tonic::transport::Channel;

pub use self::link::{Link, LinkEvent};
use self::quarantine::Quarantine;
pub use self::quarantine::{Access, Permit};
use crate::launcher;
use crate::telemetry::Span;
use crate::types::AdapterHandle;
use crate::types::options::Limits;
use crate::types::proto::prepare_adapter_request::Files;
use crate::types::proto::shard_client::ShardClient;
use crate::types::proto::{
    ExpandPromptRequest, ExpandedPrompt, HealthRequest, Plan, PrepareAdapterRequest, PreparedAdapter,
    ShardState, is_broken_connection, unix_endpoint,
};

/// An adapter or an image during whose reading the shards are lost this often is taken to be the cause.
/// Only the first time is anything else running, which costs each request one strike at most.
const READ_ATTEMPTS: usize = 3;
/// A reading that is stuck on its disk must not hold up the steps that wait for its permit.
const MAX_PERMIT_TIME: Duration = Duration::from_secs(5);
/// A call can fail a moment before the engine core hears that its shard is gone.
const LOSS_NOTICE_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Ready,
    /// A shard is late, but not yet given up.
    Silent,
    Recovering,
    /// Still recovering, past the deadline for which requests are held.
    Overdue,
}

#[derive(Clone, Copy)]
pub struct Condition {
    pub epoch: u64,
    pub phase: Phase,
}

impl Condition {
    fn is_alive(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::Silent)
    }
}

pub struct Shards {
    ranks: Vec<ShardClient<Channel>>,
    /// Rank 0's at the start, with which the others agree.
    pub state: ShardState,
    pub plan: Plan,
    condition: watch::Sender<Condition>,
    /// What each handle stands for, and the epoch in which the shards last read it.
    adapters: Mutex<HashMap<AdapterHandle, (Files, u64)>>,
    pub quarantine: Quarantine,
}

impl Shards {
    pub async fn connect(sockets: &[PathBuf]) -> Result<Self> {
        let mut ranks = Vec::new();
        let mut states = Vec::new();
        for (rank, socket) in sockets.iter().enumerate() {
            let channel = unix_endpoint(socket)?.connect().await;
            let channel =
                channel.with_context(|| format!("cannot reach shard {rank} at {}", socket.display()))?;
            let mut client = ShardClient::new(channel).max_decoding_message_size(usize::MAX);
            let health = client.health(HealthRequest {}).await;
            let state =
                health.map_err(|status| anyhow!("shard {rank} is not ready: {}", status.message()))?;
            states.push(state.into_inner());
            ranks.push(client);
        }
        check_agreement(&states)?;
        let state = states.swap_remove(0);
        let plan = state.plan.clone().context("shard 0 did not report its plan")?;
        let condition = watch::Sender::new(Condition { epoch: state.epoch, phase: Phase::Ready });
        Ok(Self { ranks, state, plan, condition, adapters: Mutex::default(), quarantine: Quarantine::new() })
    }

    pub fn condition(&self) -> Condition {
        *self.condition.borrow()
    }

    pub fn set_phase(&self, phase: Phase) {
        self.condition.send_modify(|condition| condition.phase = phase);
    }

    pub fn begin_epoch(&self, epoch: u64) {
        self.condition.send_replace(Condition { epoch, phase: Phase::Ready });
    }

    pub fn count(&self) -> usize {
        self.ranks.len()
    }

    pub fn stages(&self) -> usize {
        self.plan.layer_bounds.len().saturating_sub(1).max(1)
    }

    /// The last stage's first.
    fn replying_rank(&self) -> usize {
        self.ranks.len() - self.ranks.len() / self.stages()
    }

    /// The most tokens that can be in progress at once.
    pub fn token_capacity(&self) -> usize {
        match self.state.cache_groups.is_empty() {
            false => self.plan.kv_blocks as usize * self.state.block_size as usize,
            true => self.plan.max_step_tokens as usize,
        }
    }

    /// A request that is allowed but can never fit would block the queue for good.
    pub fn check_limits(&self, limits: &Limits) -> Result<()> {
        let (flag, limit) = match self.state.cache_groups.is_empty() {
            false => ("--max-total-tokens", limits.max_total_tokens),
            true => ("--max-input-length", limits.max_input_length),
        };
        let capacity = self.token_capacity();
        ensure!(limit <= capacity, "{flag} is {limit}, but the shards hold {capacity} tokens. Lower {flag}");
        Ok(())
    }

    pub async fn prepare_adapter(
        &self,
        handle: AdapterHandle,
        files: &Files,
        span: &Span,
    ) -> Result<PreparedAdapter, Status> {
        let (prepared, epoch) =
            self.read_through_restarts(|| self.read_on_all_ranks(handle, files, span)).await?;
        self.adapters().insert(handle, (files.clone(), epoch));
        Ok(prepared)
    }

    pub async fn prepare_again(&self, handle: AdapterHandle) -> Result<(), String> {
        let Some((files, _)) = self.adapters().get(&handle).cloned() else { return Ok(()) };
        let span = Span::default();
        let read = self.read_through_restarts(|| self.read_on_all_ranks(handle, &files, &span)).await;
        let (_, epoch) = read.map_err(|status| status.message().to_owned())?;
        self.adapters().entry(handle).and_modify(|entry| entry.1 = epoch);
        Ok(())
    }

    pub async fn expand_prompt(
        &self,
        request: &ExpandPromptRequest,
        span: &Span,
    ) -> Result<ExpandedPrompt, Status> {
        let expand =
            || async { self.ranks[0].clone().expand_prompt(span.grpc_request(request.clone())).await };
        self.read_through_restarts(expand).await.map(|(expanded, _)| expanded.into_inner())
    }

    pub fn forget_adapter(&self, handle: AdapterHandle) {
        self.adapters().remove(&handle);
    }

    pub fn knows(&self, handle: AdapterHandle) -> bool {
        self.adapters().contains_key(&handle)
    }

    /// Whether the shards that run now have read it.
    pub fn holds(&self, handle: AdapterHandle) -> bool {
        let now = self.condition();
        now.is_alive() && self.adapters().get(&handle).is_some_and(|(_, epoch)| *epoch == now.epoch)
    }

    fn adapters(&self) -> MutexGuard<'_, HashMap<AdapterHandle, (Files, u64)>> {
        self.adapters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// With the epoch of the shards that answered.
    async fn read_through_restarts<T, Reading: Future<Output = Result<T, Status>>>(
        &self,
        read: impl Fn() -> Reading,
    ) -> Result<(T, u64), Status> {
        let mut condition = self.condition.subscribe();
        for attempt in 1..=READ_ATTEMPTS {
            let permit =
                self.quarantine.acquire(if attempt == 1 { Access::Shared } else { Access::Alone }).await;
            let _ = condition.wait_for(|now| now.phase != Phase::Recovering).await;
            let Condition { epoch, phase } = self.condition();
            if phase == Phase::Overdue {
                return Err(Status::unavailable(
                    "the model's shards are down. Retry once the server is ready",
                ));
            }
            let mut reading = std::pin::pin!(read());
            let read = match tokio::time::timeout(MAX_PERMIT_TIME, &mut reading).await {
                Ok(read) => read,
                Err(_) => {
                    drop(permit);
                    reading.await
                }
            };
            match read {
                Err(status) if is_broken_connection(&status) => {
                    tracing::warn!(
                        epoch,
                        cause = status.message(),
                        "the reading of an adapter or an image was cut off"
                    );
                    let lost = condition.wait_for(|now| !now.is_alive() || now.epoch > epoch);
                    let _ = tokio::time::timeout(LOSS_NOTICE_TIME, lost).await;
                }
                read => return Ok((read?, epoch)),
            }
        }
        launcher::report_progress();
        Err(Status::invalid_argument("the shards crashed each time that they read it. It may be too large"))
    }

    /// Rank 0's answer, with the most bytes of any. It waits for every rank even after a failure, so that
    /// an eviction cannot overtake a slow one.
    async fn read_on_all_ranks(
        &self,
        handle: AdapterHandle,
        files: &Files,
        span: &Span,
    ) -> Result<PreparedAdapter, Status> {
        let calls = self.ranks.iter().cloned().map(|mut client| async move {
            let request = PrepareAdapterRequest { handle, files: Some(files.clone()) };
            client.prepare_adapter(span.grpc_request(request)).await.map(tonic::Response::into_inner)
        });
        let prepared = join_all(calls).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        let bytes = prepared.iter().map(|adapter| adapter.bytes).max().unwrap_or(0);
        Ok(PreparedAdapter { bytes, ..prepared.into_iter().next().unwrap_or_default() })
    }
}

fn check_agreement(states: &[ShardState]) -> Result<()> {
    let describe = |state: &ShardState| format!("version {} with plan {}", state.version, state.plan_digest);
    let first = describe(states.first().context("there are no shards")?);
    for (rank, other) in states.iter().map(describe).enumerate() {
        ensure!(
            other == first,
            "shard 0 runs {first}, but shard {rank} runs {other}. Give all the same Graft, model and flags"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_disagree_are_both_named() {
        let state = |version: &str, digest: &str| ShardState {
            version: version.into(),
            plan_digest: digest.into(),
            ..ShardState::default()
        };
        assert!(check_agreement(&[state("1", "aa"), state("1", "aa")]).is_ok());
        assert!(check_agreement(&[state("1", "aa"), state("2", "aa")]).is_err());
        let error = check_agreement(&[state("1", "aa"), state("1", "aa"), state("1", "bb")]).unwrap_err();
        let expected = "shard 0 runs version 1 with plan aa, but shard 2 runs version 1 with plan bb";
        assert!(error.to_string().starts_with(expected), "{error}");
    }
}
