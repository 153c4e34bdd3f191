//! The commands as typed, on a journal of three records.

use std::fs;

use aenv_journal::{FsDisk, Journal, Options, Space};
use aenv_statemachine::{Actor, Image, Machine, Owner, Record, SandboxEvent, Seconds};
use clap::Parser;
use serde_json::Value;
use tempfile::TempDir;

use super::*;

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    args: JournalArgs,
}

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        let (mut journal, _) =
            Journal::open(FsDisk::new(home.path().join("journal")), Options::default()).unwrap();
        for n in 1..=3 {
            let image = Image { machine: Machine { vcpus: 1, memory_mib: 128 }, disks: vec![], memory: None };
            let (sandbox, op, owner) = (u128::from(n).into(), u128::from(n).into(), Owner::Client);
            let (image, spec, ttl) = (Some(Box::new(image)), Box::default(), Seconds(1));
            let event = SandboxEvent::CreateRequested {
                sandbox,
                op,
                template: None,
                image,
                spec,
                ttl,
                key: None,
                owner,
            };
            let record = Record { at: Timestamp(n * 1000), actor: Actor::Node, owner, event: event.into() };
            journal.append(&[record.encode()], Space::Ordinary).unwrap();
        }
        Self(home)
    }

    /// Whether the command succeeded, and the JSON lines that it printed.
    fn run(&self, words: &[&str]) -> (bool, Vec<Value>) {
        let line = Line::try_parse_from([&["journal"], words, &["--output", "json"]].concat()).unwrap();
        let mut out = Vec::new();
        let succeeded = execute(line.args, self.0.path(), &mut out).is_ok();
        let lines = String::from_utf8(out).unwrap();
        (succeeded, lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    fn positions(&self, words: &[&str]) -> Vec<u64> {
        let (succeeded, rows) = self.run(words);
        assert!(succeeded);
        rows.iter().map(|row| row["lsn"].as_u64().unwrap()).collect()
    }
}

#[test]
fn show_and_state_take_positions_times_and_ages() {
    let home = Home::new();
    assert_eq!(home.positions(&["show", "--from", "2", "--kind", "killed,create_requested"]), [2, 3]);
    assert_eq!(home.positions(&["show", "--sandbox", &format!("{:032x}", 3)]), [3]);
    assert_eq!(home.positions(&["show", "--since", "1970-01-01T01:00:02+01:00", "--until", "2d"]), [2, 3]);
    assert_eq!(home.positions(&["state", "--at", "1"]), [1]);
    assert_eq!(home.positions(&["state", "--at", "1970-01-01T00:00:02.5Z"]), [2]);
    assert!(!home.run(&["state", "--at", "4"]).0);
    assert!(moment::point("yesterday").is_err());
}

#[test]
fn export_cursor_resumes_and_vouches_for_both_the_journal_and_the_export() {
    let home = Home::new();
    let (_, rows) = home.run(&["export"]);
    let cursor = |n: usize| rows[n]["cursor"].as_str().unwrap();
    assert_eq!(home.run(&["export", "--cursor", cursor(0)]).1, rows[1..]);
    assert_eq!(home.run(&["verify", "--head", cursor(1)]).1[0]["confirmed"], 2);

    let file = home.0.path().join("audit.jsonl");
    let check = ["verify", "--export", file.to_str().unwrap(), "--head", cursor(2)];
    for (kept, sound) in [(3, true), (2, false)] {
        fs::write(&file, rows[..kept].iter().map(|row| format!("{row}\n")).collect::<String>()).unwrap();
        let (succeeded, verdict) = home.run(&check);
        assert_eq!((succeeded, verdict[0]["ok"].as_bool()), (sound, Some(sound)));
    }
}

#[test]
fn damage_fails_verify_until_it_is_repaired() {
    let home = Home::new();
    let segment = home.0.path().join("journal/00000000000000000001.segment");
    let mut bytes = fs::read(&segment).unwrap();
    bytes[1100] ^= 1;
    fs::write(&segment, bytes).unwrap();

    assert_eq!(home.run(&["repair", "--dry-run"]).1[0]["last_seen"], 3);
    let (succeeded, verdict) = home.run(&["verify"]);
    assert_eq!((succeeded, verdict[0]["problems"][0]["offset"].as_u64()), (false, Some(1024)));
    let (_, repair) = home.run(&["repair"]);
    assert!(home.run(&["verify"]).0);
    assert_eq!(home.positions(&["show"]), [1]);
    assert!(!home.run(&["verify", "--dir", repair[0]["original"].as_str().unwrap()]).0);
}
