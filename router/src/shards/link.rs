//! The router's tie to one life of the shards: their step streams and their heartbeat, or the wait for
//! their next life. Dropping a link silences it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

use super::{Phase, Shards};
use crate::types::proto::shard_client::ShardClient;
use crate::types::proto::{HealthRequest, ShardState, Step, StepReply};

const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
/// A shard answers on another thread than its steps, so only a frozen process is this late.
const HEARTBEAT_LATE: Duration = Duration::from_secs(2);
const HEARTBEAT_LOST: Duration = Duration::from_secs(10);
const RESTART_POLL_PERIOD: Duration = Duration::from_millis(100);

pub enum LinkEvent {
    Reply(Box<StepReply>),
    Lost(String),
    /// With the new epoch. An error means that the new shards run another model.
    Restarted(Result<u64>),
}

pub struct Link {
    steps: Vec<mpsc::UnboundedSender<Step>>,
    events: mpsc::UnboundedReceiver<LinkEvent>,
    _tasks: JoinSet<()>,
}

impl Link {
    pub fn open(shards: &Arc<Shards>) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let (mut steps, mut tasks) = (Vec::new(), JoinSet::new());
        for (rank, client) in shards.ranks.iter().cloned().enumerate() {
            let (step_sender, step_receiver) = mpsc::unbounded_channel();
            steps.push(step_sender);
            let (sender, has_results) = (sender.clone(), rank == shards.replying_rank());
            tasks.spawn(async move {
                let pass_on = |reply| {
                    if has_results {
                        let _ = sender.send(LinkEvent::Reply(Box::new(reply)));
                    }
                };
                let cause = match run_stream(client, step_receiver, pass_on).await {
                    Ok(()) => "it closed its stream".into(),
                    Err(status) => status.message().to_owned(),
                };
                let _ = sender.send(LinkEvent::Lost(format!("Shard {rank} failed: {cause}")));
            });
        }
        let shards = shards.clone();
        tasks.spawn(async move { _ = sender.send(LinkEvent::Lost(watch_heartbeat(&shards).await)) });
        Self { steps, events, _tasks: tasks }
    }

    pub fn await_restart(shards: &Arc<Shards>) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let (shards, mut tasks) = (shards.clone(), JoinSet::new());
        tasks.spawn(async move { _ = sender.send(LinkEvent::Restarted(next_epoch(&shards).await)) });
        Self { steps: Vec::new(), events, _tasks: tasks }
    }

    pub fn is_open(&self) -> bool {
        !self.steps.is_empty()
    }

    pub fn send(&self, step: &Step) {
        for rank in &self.steps {
            // A closed stream is reported among the events.
            let _ = rank.send(step.clone());
        }
    }

    pub async fn next(&mut self) -> Option<LinkEvent> {
        self.events.recv().await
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

async fn states(shards: &Shards) -> Result<Vec<ShardState>, Status> {
    let ask = |mut client: ShardClient<Channel>| async move {
        Ok(client.health(HealthRequest {}).await?.into_inner())
    };
    try_join_all(shards.ranks.iter().cloned().map(ask)).await
}

/// Returns once a rank has stopped answering. A dead one shows in its stream too.
async fn watch_heartbeat(shards: &Shards) -> String {
    loop {
        sleep(HEARTBEAT_PERIOD).await;
        let mut heartbeat = std::pin::pin!(states(shards));
        if timeout(HEARTBEAT_LATE, &mut heartbeat).await.is_err() {
            shards.set_phase(Phase::Silent);
            if timeout(HEARTBEAT_LOST - HEARTBEAT_LATE, heartbeat).await.is_err() {
                return format!("A shard has not answered for {HEARTBEAT_LOST:?}.");
            }
            shards.set_phase(Phase::Ready);
        }
    }
}

async fn next_epoch(shards: &Shards) -> Result<u64> {
    let lost = shards.condition().epoch;
    loop {
        sleep(RESTART_POLL_PERIOD).await;
        let Ok(Ok(states)) = timeout(HEARTBEAT_LATE, states(shards)).await else { continue };
        if states.iter().all(|state| state.epoch > lost && state.epoch == states[0].epoch) {
            let same = states.iter().all(|state| state.plan_digest == shards.state.plan_digest);
            ensure!(same, "the restarted shards run another plan. Did the model's files change?");
            return Ok(states[0].epoch);
        }
    }
}
