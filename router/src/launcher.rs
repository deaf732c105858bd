//! The link to the launcher: events go out on stdout, and the end of stdin means that it died.

use std::io::Write;
use std::net::SocketAddr;

use serde_json::{Value, json};

pub fn report_ready(address: SocketAddr) {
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
