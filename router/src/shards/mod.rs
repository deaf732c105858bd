//! The connections to the shards, which act as one.

mod engine;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

pub use self::engine::{Engine, Submission, Update};
use crate::options::Limits;
use crate::proto::prepare_adapter_request::Files;
use crate::proto::shard_client::ShardClient;
use crate::proto::{
    HealthRequest, Plan, PrepareAdapterRequest, PreparedAdapter, ShardState, Step, StepReply, Task,
    unix_endpoint,
};
use crate::scheduler::AdapterHandle;

pub struct Shards {
    ranks: Vec<ShardClient<Channel>>,
    /// Rank 0's, with which the others agree.
    pub state: ShardState,
    pub plan: Plan,
}

/// Each rank's `Run` stream.
struct StepStreams {
    steps: Vec<mpsc::UnboundedSender<Step>>,
    /// Rank 0's replies, and the loss of any rank.
    replies: mpsc::UnboundedReceiver<Result<StepReply>>,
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
        Ok(Self { ranks, state, plan })
    }

    /// The most tokens that can be in progress at once.
    pub fn token_capacity(&self) -> usize {
        match self.state.task() {
            Task::Generate => self.plan.kv_blocks as usize * self.state.block_tokens as usize,
            Task::Embed | Task::ClassifyTokens => self.plan.max_step_tokens as usize,
        }
    }

    /// A request that is allowed but can never fit would block the queue for good.
    pub fn check_limits(&self, limits: &Limits) -> Result<()> {
        let (flag, limit) = match self.state.task() {
            Task::Generate => ("--max-total-tokens", limits.max_total_tokens),
            Task::Embed | Task::ClassifyTokens => ("--max-input-length", limits.max_input_length),
        };
        let capacity = self.token_capacity();
        ensure!(limit <= capacity, "{flag} is {limit}, but the shards hold {capacity} tokens. Lower {flag}");
        Ok(())
    }

    /// Reports the most that any rank needs. It waits for every rank even after a failure, so that
    /// an eviction cannot overtake a slow one.
    pub async fn prepare_adapter(
        &self,
        handle: AdapterHandle,
        files: &Files,
    ) -> Result<PreparedAdapter, Status> {
        let calls = self.ranks.iter().cloned().map(|mut client| async move {
            let request = PrepareAdapterRequest { handle, files: Some(files.clone()) };
            client.prepare_adapter(request).await.map(tonic::Response::into_inner)
        });
        let prepared = join_all(calls).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        Ok(prepared.into_iter().max_by_key(|adapter| adapter.bytes).unwrap_or_default())
    }

    fn open_streams(&self) -> StepStreams {
        let (reply_sender, replies) = mpsc::unbounded_channel();
        let open = |(rank, client): (usize, &ShardClient<Channel>)| {
            let (step_sender, steps) = mpsc::unbounded_channel();
            let (client, reply_sender) = (client.clone(), reply_sender.clone());
            tokio::spawn(async move {
                let pass_on = |reply| {
                    if rank == 0 {
                        let _ = reply_sender.send(Ok(reply));
                    }
                };
                let cause = match run_stream(client, steps, pass_on).await {
                    Ok(()) => "it closed its stream".into(),
                    Err(status) => status.message().to_owned(),
                };
                let _ = reply_sender.send(Err(anyhow!("shard {rank} was lost: {cause}")));
            });
            step_sender
        };
        StepStreams { steps: self.ranks.iter().enumerate().map(open).collect(), replies }
    }
}

async fn run_stream(
    mut client: ShardClient<Channel>,
    steps: mpsc::UnboundedReceiver<Step>,
    on_reply: impl Fn(StepReply),
) -> Result<(), Status> {
    let mut replies = client.run(UnboundedReceiverStream::new(steps)).await?.into_inner();
    while let Some(reply) = replies.message().await? {
        on_reply(reply);
    }
    Ok(())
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
