//! Old records are shown and exported as the release that wrote them did.
//!
//! The journal here has the records of the state machine's fixtures of versions 1 to 3. Every
//! expected value is what `aenv journal` of commit 61ab987 printed for it.

use aenv_replay::{Anchor, Cursor, Exporter, Format, check_export, describe, describe_line, verify};
use sha2::{Digest, Sha256};

use crate::*;

const EXPORT: &str = include_str!("../../fixtures/released.jsonl");
const V1: &str = include_str!("../../../statemachine/fixtures/v1.hex");
const V2: &str = include_str!("../../../statemachine/fixtures/v2.hex");
const V3: &str = include_str!("../../../statemachine/fixtures/v3.hex");
const V3_FIELDS: &str = include_str!("../../../statemachine/fixtures/v3-fields.hex");

fn payloads(fixture: &str) -> Vec<Vec<u8>> {
    fixture.lines().map(|line| hex::decode(line).unwrap()).collect()
}

fn old_node() -> Node {
    let mut node = Node::new(Retention::Everything);
    for (fixture, checkpoints) in [(V1, 1), (V2, 1), (V3, 1), (V3_FIELDS, 0)] {
        let all = payloads(fixture);
        node.journal.append(&all[..all.len() - checkpoints], Space::Ordinary).unwrap();
    }
    node
}

fn export(node: &Node, format: Format, after: Option<Cursor>) -> String {
    let mut out = Vec::new();
    Exporter::new(&node.history(), format, after).unwrap().write(&mut out).unwrap();
    String::from_utf8(out).unwrap()
}

fn last_cursor(export: &str) -> String {
    let row: serde_json::Value = serde_json::from_str(export.lines().last().unwrap()).unwrap();
    row["cursor"].as_str().unwrap().into()
}

#[test]
fn old_records_are_exported_and_shown_byte_for_byte() {
    let node = old_node();
    let exported = export(&node, Format::JsonLines, None);
    exported.lines().zip(EXPORT.lines()).for_each(|(found, expected)| assert_eq!(found, expected));
    assert_eq!(exported.len(), EXPORT.len());

    let all = records(&node.history());
    let show =
        |line: fn(Lsn, &Decoded) -> String| all.iter().map(|(lsn, it)| line(*lsn, it) + "\n").collect();
    for (text, digest) in [
        (
            export(&node, Format::Csv, None),
            "0a8fae9af3c58c7bd772b1c0450a89cf7b2188d3d78fcf73792248670f8a271f",
        ),
        (
            export(&node, Format::CloudEvents, None),
            "00ffce40cf87104ed97e9f3d24155ce31ed466a50c9efdabb05439cfe3bbf1bf",
        ),
        (show(describe_line), "22169b18a507fc0ca612ce2cf327c95f85ce20e2b592595f30b4e5678a195ab8"),
        (
            show(|lsn, it| describe(lsn, it).to_string()),
            "7cc2a96a8ec1b7a49d9e220fc1d5cde4b3b780115eff1e243d39a5d796bcb304",
        ),
    ] {
        assert_eq!(hex::encode(Sha256::digest(&text)), digest, "{text}");
    }
}

#[test]
fn kept_cursor_resumes_into_new_records_and_the_joined_export_is_confirmed() {
    let mut node = old_node();
    node.create(None);
    let joined =
        EXPORT.to_owned() + &export(&node, Format::JsonLines, Some(last_cursor(EXPORT).parse().unwrap()));
    assert!(joined == export(&node, Format::JsonLines, None));
    for (kept, later) in [(EXPORT, 2), (&joined, 0)] {
        assert_eq!(
            check_export(joined.as_bytes(), None, last_cursor(kept).parse().unwrap()).unwrap().later,
            later
        );
    }
    let verdict = verify(&node.history(), Some(last_cursor(EXPORT).parse().unwrap())).unwrap();
    assert_eq!(verdict.to_json()["confirmed"], EXPORT.lines().count());
}

#[test]
fn journal_that_goes_on_from_any_old_version_verifies() {
    for fixture in [V1, V2, V3] {
        let (mut node, mut old) = (Node::new(Retention::Everything), payloads(fixture));
        let checkpoint = old.pop().unwrap();
        node.journal.append(&old, Space::Ordinary).unwrap();
        node.journal.checkpointer().write(&checkpoint).unwrap();
        let (kept, state) = (Anchor(node.journal.head()), State::decode(&checkpoint).unwrap());
        (node.states, node.state) = (vec![state.clone()], Live::new(state, Policy::default(), node.now));
        let sandbox = node.create(None);
        node.fork(sandbox, 2);
        node.checkpoint();
        let verdict = verify(&node.history(), Some(kept)).unwrap();
        assert!(verdict.is_sound() && verdict.to_json()["checkpoints_replayed"] == 2, "{verdict}");
    }
}
