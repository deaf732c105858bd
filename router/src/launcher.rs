//! The link to the launcher: events go out on stdout. Stdin brings one line of notes, and ends when it dies.

use std::io::Write;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tokio::runtime::Handle;

const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);
const READY_NOTE: &str = "ready";

/// What earlier routers of this server left with [`note`].
pub struct Notes(Map<String, Value>);

impl Notes {
    pub fn receive() -> anyhow::Result<Self> {
        let mut line = String::new();
        std::io::stdin().read_line(&mut line)?;
        Ok(Self(serde_json::from_str(&line).context("the launcher sent no notes. Start with `graft`")?))
    }

    pub fn is_restart(&self) -> bool {
        self.0.contains_key(READY_NOTE)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        T::deserialize(self.0.get(key)?).ok()
    }

    /// Those whose keys have this prefix, by the rest of the key.
    pub fn under<T: DeserializeOwned>(&self, prefix: &str) -> impl Iterator<Item = (String, T)> {
        self.0.keys().filter_map(move |key| Some((key.strip_prefix(prefix)?.into(), self.get(key)?)))
    }
}

/// Leaves a value for the next router, or takes it back.
pub fn note(key: &str, value: Option<&impl Serialize>) {
    report(&json!({"event": "note", "key": key, "value": value}));
}

/// Says that the runtime still runs its tasks. A thread does the writing, which may block.
pub fn start_heartbeat(runtime: Handle) {
    std::thread::spawn(move || {
        while runtime.block_on(runtime.spawn(async {})).is_ok() {
            report(&json!({"event": "alive"}));
            std::thread::sleep(HEARTBEAT_PERIOD);
        }
    });
}

pub fn report_ready(address: SocketAddr) {
    note(READY_NOTE, Some(&true));
    report(&json!({"event": "ready", "address": address}));
}

/// Asks for the shards of this epoch to be replaced.
pub fn report_lost_shards(epoch: u64, cause: &str) {
    report(&json!({"event": "shards_lost", "epoch": epoch, "message": cause}));
}

/// Says that restarts are getting somewhere: a token was made, or a culprit was found.
pub fn report_progress() {
    report(&json!({"event": "progress"}));
}

pub fn report_failure(error: &anyhow::Error) {
    report(&json!({"event": "failed", "message": format!("{error:#}")}));
}

fn report(event: &Value) {
    // If the launcher is gone, there is nobody left to tell.
    let _ = writeln!(std::io::stdout(), "{event}");
}

pub fn exit_with_launcher() {
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(1);
    });
}
