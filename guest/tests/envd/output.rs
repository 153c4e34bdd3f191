//! Readers that are slow, stalled or absent.

use std::time::Duration;

use aenv_protocol::connect::{Code, Codec};
use aenv_protocol::envd::process::process_event::Event;

use crate::client::eventually;
use crate::command::{by_pid, shell, stdin};
use crate::server::Server;

/// More than the agent's backlog and the kernel's socket buffers hold together.
const FLOOD: &str = "read go; head -c 48000000 /dev/zero";
const FLOOD_LEN: usize = 48_000_000;
const NEVER_STALLED: [&str; 2] = ["--stall-ms", "3600000"];

#[tokio::test]
async fn a_slow_reader_loses_nothing() {
    let server = Server::start_with(Codec::Proto, &NEVER_STALLED).await;
    let mut command = server.envd.start(shell(FLOOD)).await.unwrap();
    server.envd.input(command.pid, stdin("\n")).await.unwrap();
    while !matches!(command.next().await.unwrap(), Event::End(_)) {
        // This is the reader's slowness, not a wait.
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    assert_eq!(command.stdout.len(), FLOOD_LEN);
}

#[tokio::test]
async fn a_stalled_reader_holds_up_no_other_and_is_told_of_its_loss() {
    let server = Server::start_with(Codec::Proto, &NEVER_STALLED).await;
    let mut stalled = server.envd.start(shell(FLOOD)).await.unwrap();
    let mut reading = server.envd.connect(by_pid(stalled.pid)).await.unwrap();
    server.envd.input(stalled.pid, stdin("\n")).await.unwrap();
    assert_eq!(reading.finish().await.unwrap().exit_code, 0);
    assert_eq!(reading.stdout.len(), FLOOD_LEN);
    assert_eq!(stalled.finish().await.unwrap_err().code, Code::DataLoss);
}

#[tokio::test]
async fn a_command_finishes_in_bounded_memory_when_its_only_reader_stalls_or_leaves() {
    let server = Server::start_with(Codec::Proto, &["--stall-ms", "50"]).await;
    let mut stalled = server.envd.start(shell(FLOOD)).await.unwrap();
    let abandoned = server.envd.start(shell(FLOOD)).await.unwrap().pid;
    for pid in [stalled.pid, abandoned] {
        server.envd.input(pid, stdin("\n")).await.unwrap();
    }
    eventually(async { while !server.envd.list().await.is_empty() {} }).await;
    assert_eq!(stalled.finish().await.unwrap_err().code, Code::DataLoss);
    assert!(server.peak_memory_mib() < 40, "{} MiB", server.peak_memory_mib());
}

#[tokio::test]
async fn a_command_with_moderate_output_never_waits_for_a_stalled_reader_who_loses_nothing() {
    let server = Server::start_with(Codec::Proto, &NEVER_STALLED).await;
    let mut stalled = server.envd.start(shell("head -c 4000000 /dev/zero")).await.unwrap();
    eventually(async { while !server.envd.list().await.is_empty() {} }).await;
    assert_eq!(stalled.finish().await.unwrap().exit_code, 0);
    assert_eq!(stalled.stdout.len(), 4_000_000);
}
