//! What has been stored goes on being read, and what is not known is refused.

mod samples;

use std::{collections::BTreeSet, env, fs};

use aenv_statemachine::*;
use serde_json::{Value, json};

/// For versions 1 to 3: one record per line in hexadecimal, then the state that they lead to.
const RELEASED: [&str; 3] = [
    include_str!("../../fixtures/v1.hex"),
    include_str!("../../fixtures/v2.hex"),
    include_str!("../../fixtures/v3.hex"),
];
/// Records of version 3 with every field set and every variant used. They are no history.
const V3_FIELDS: &str = include_str!("../../fixtures/v3-fields.hex");
const V4: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/v4.jsonl");

/// A fixture's records, without its checkpoint.
fn decode_all(fixture: &str) -> impl Iterator<Item = Decoded> {
    let count = fixture.lines().count() - usize::from(fixture != V3_FIELDS);
    fixture.lines().take(count).map(|line| Decoded::decode(&hex::decode(line).unwrap()).unwrap())
}

fn to_record(Decoded { envelope: Envelope { at, actor, owner, .. }, event, .. }: Decoded) -> Option<Record> {
    Some(Record { at, actor, owner, event: event? })
}

fn line(record: &Record) -> Value {
    let Record { at, actor, owner, event } = record;
    json!({ "record": hex::encode(record.encode()), "at": at, "actor": actor, "owner": owner, "json": event })
}

#[test]
fn records_of_every_released_version_replay_to_their_checkpoint() {
    for fixture in RELEASED {
        let mut state = State::default();
        decode_all(fixture).for_each(|record| record.apply(&mut state).unwrap());
        let checkpoint = State::decode(&hex::decode(fixture.lines().last().unwrap()).unwrap()).unwrap();
        assert!(state.agrees_with(&checkpoint) && !State::default().agrees_with(&checkpoint));
        checkpoint.check_invariants().unwrap();
    }
}

#[test]
fn upgraded_event_says_all_that_the_old_one_did() {
    for old in RELEASED.into_iter().chain([V3_FIELDS]).flat_map(decode_all).filter(|it| it.event.is_some()) {
        let (mut before, mut after) = (json!(old), json!(old.event));
        let recipe = before.get_mut("spec").and_then(|spec| spec.as_object_mut()?.remove("recipe"));
        let owner = after.as_object_mut().unwrap().remove("owner");
        assert_eq!(before, after);
        assert_eq!(recipe.is_some_and(|it| it.is_string()), owner.is_some());
        assert_eq!(old.envelope.owner.is_client(), owner.is_none());
        assert_eq!(old.envelope.sandboxes, Vec::from_iter(old.event.unwrap().sandboxes()));
    }
}

#[test]
fn old_option_is_impossible_without_its_request() {
    let options = Vec::from_iter(decode_all(RELEASED[2]).filter(|it| it.event.is_none()));
    let refused = options.iter().map(|it| it.apply(&mut State::default()).unwrap_err().0);
    assert_eq!(BTreeSet::from_iter(refused), ["memory_waived", "spread_requested"].into());
}

/// `UPDATE_FIXTURES=1` adds the samples that the fixture lacks. Lines that a release wrote must stay.
#[test]
fn version_4_keeps_its_bytes_and_its_json() {
    let states = samples::states().into_iter().map(|it| json!({ "checkpoint": hex::encode(it.encode()) }));
    let wanted =
        samples::records().iter().map(line).chain(states).map(|it| it.to_string()).collect::<Vec<_>>();
    let mut fixture = fs::read_to_string(V4).unwrap_or_default();
    for sample in wanted {
        if !fixture.contains(&sample) {
            assert!(env::var_os("UPDATE_FIXTURES").is_some(), "the fixture lacks {sample}");
            fixture += &(sample + "\n");
            fs::write(V4, &fixture).unwrap();
        }
    }

    let mut kinds = BTreeSet::new();
    for pinned in fixture.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let bytes =
            hex::decode(pinned["record"].as_str().or(pinned["checkpoint"].as_str()).unwrap()).unwrap();
        if pinned["checkpoint"].is_string() {
            assert_eq!(State::decode(&bytes).unwrap().encode(), bytes);
            continue;
        }
        let decoded = Decoded::decode(&bytes).unwrap();
        let kind = decoded.event.as_ref().unwrap().kind();
        assert_eq!(Envelope::decode(&bytes).unwrap(), decoded.envelope);
        assert_eq!((json!(decoded), &*decoded.envelope.kind), (pinned["json"].clone(), kind));
        assert_eq!(line(&to_record(decoded).unwrap()), pinned);
        kinds.insert(kind);
    }
    assert_eq!(kinds, Event::KINDS.iter().copied().collect(), "every event needs a sample");
}

#[test]
fn every_sample_is_read_back_as_it_was() {
    for record in samples::records() {
        assert_eq!(to_record(Decoded::decode(&record.encode()).unwrap()), Some(record));
    }
    for state in samples::states() {
        assert_eq!(State::decode(&state.encode()).unwrap(), state);
    }
}

/// What is refused as newer when any one bit is flipped. Nothing may panic.
fn newer_after_a_flip<T>(bytes: &[u8], decode: fn(&[u8]) -> Result<T, DecodeError>) -> BTreeSet<String> {
    let flip = |bit: usize| {
        let mut bytes = bytes.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        if let Err(DecodeError::Newer(what)) = decode(&bytes) { Some(what) } else { None }
    };
    (0..bytes.len() * 8).filter_map(flip).collect()
}

#[test]
fn unknown_version_kind_field_variant_or_section_is_refused_as_newer() {
    let record = newer_after_a_flip(&samples::records()[0].encode(), Decoded::decode);
    for what in [
        "format version 5",
        "version 3 of the event \"create_requested\"",
        "version 1 of the event \"breate_requested\"",
        "field 31 of Envelope",
        "field 31 of Spec",
        "variant 128 of OnTimeout",
    ] {
        assert!(record.contains(what), "{what} is not among {record:?}");
    }
    let state = newer_after_a_flip(&samples::states()[0].encode(), State::decode);
    for what in ["version 3 of the section \"sandboxes\"", "version 1 of the section \"randboxes\""] {
        assert!(state.contains(what), "{what} is not among {state:?}");
    }
}

#[test]
fn envelope_is_read_even_if_the_kind_is_unknown() {
    let record = samples::records().remove(0);
    let mut bytes = record.encode();
    let start = bytes.windows(6).position(|it| it == b"create").unwrap();
    bytes[start..][..6].copy_from_slice(b"future");
    let Envelope { kind, sandboxes, .. } = Envelope::decode(&bytes).unwrap();
    assert_eq!((&*kind, sandboxes), ("future_requested", record.event.sandboxes().collect()));
}

#[test]
fn record_that_is_cut_short_is_refused() {
    let bytes = samples::records()[0].encode();
    assert!((0..bytes.len()).all(|length| Decoded::decode(&bytes[..length]).is_err()));
}
