//! Events, time travel, lineage and verification.

use aenv_journal::Head;
use aenv_replay::{Anchor, Error, Filter, Lineage, Point, describe, describe_line, verify};
use serde_json::json;

use crate::*;

#[test]
fn ending_event_is_flat_and_says_why() {
    let story = Story::new(Retention::Everything);
    let filter = Filter { sandboxes: vec![story.forks[1]], ..Filter::default() };
    let all = records(&story.node.history());
    let events: Vec<_> =
        all.iter().filter(|(_, r)| filter.matches(&r.envelope)).map(|(l, r)| describe(*l, r)).collect();
    let kinds: Vec<_> = events.iter().map(|event| event["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["forked", "started", "kill_requested", "killed"]);
    let last = &events[3];
    assert_eq!(
        json!([last["reason"], last["platform_fault"], last["outcome"]]),
        json!(["vm_crashed", true, "failed"])
    );

    assert_eq!(describe(all[0].0, &all[0].1)["spec"]["metadata"]["deadline"], HOSTILE);
    let started = describe(all[1].0, &all[1].1);
    assert_eq!(started["time"], "2027-01-15T08:00:03.200Z");
    assert_eq!(started["deadline"], "2027-01-15T08:05:03.200Z");
}

#[test]
fn users_text_never_reaches_a_terminal_as_controls() {
    let node = Story::new(Retention::Everything).node;
    let history = node.history();
    let lines = records(&history).iter().map(|(lsn, record)| describe_line(*lsn, record)).collect::<String>();
    let state = history.state_at(Point::End).unwrap().to_string();
    for text in [lines, state, Lineage::read(&history, None).unwrap().to_string()] {
        assert!(text.contains("=1+1\\n<") && !text.contains("=1+1\n") && !text.contains('\u{1b}'), "{text}");
    }
}

#[test]
fn state_at_any_position_or_time_is_the_state_the_node_had() {
    let node = Story::new(Retention::Everything).node;
    let history = node.history();
    for (lsn, state) in (0..).zip(&node.states) {
        assert_eq!(history.state_at(Point::Position(Lsn(lsn))).unwrap().state, *state);
    }
    assert_eq!(history.state_at(Point::End).unwrap().state, *node.state);
    let at = |time| history.state_at(Point::Time(Timestamp(time))).unwrap().lsn;
    let started = records(&history)[1].1.envelope.at.0;
    assert_eq!(
        [at(0), at(started - 1), at(started), at(u64::MAX)],
        [Lsn(0), Lsn(1), Lsn(2), node.journal.last()]
    );
    assert!(matches!(
        history.state_at(Point::Position(node.journal.last().next())),
        Err(Error::PastTheEnd { .. })
    ));
}

#[test]
fn every_tool_works_from_the_oldest_checkpoint_after_retention() {
    let story = Story::new(Retention::Bytes(0));
    let history = story.node.history();
    for point in [Point::Position(Lsn(2)), Point::Time(Timestamp(0))] {
        assert!(matches!(history.state_at(point), Err(Error::TooEarly(Some(_)))));
    }
    assert_eq!(history.state_at(Point::End).unwrap().state, *story.node.state);
    assert!(verify(&history, None).unwrap().is_sound());
    assert!(Lineage::read(&history, None).unwrap().to_string().contains(&story.grandchild.to_string()));
    let report = aenv_replay::Report::read(&history, None, 100).unwrap().to_string();
    assert_eq!(report.matches("<details").count(), 6);
}

#[test]
fn tree_hangs_forks_under_parents_and_sandboxes_under_snapshots() {
    let story = Story::new(Retention::Everything);
    let shape = |family| -> Vec<String> {
        let nodes = Lineage::read(&story.node.history(), family).unwrap().to_json();
        let line = |node: &serde_json::Value| format!("{} {} {}", node["depth"], node["type"], node["state"]);
        nodes.as_array().unwrap().iter().map(|node| line(node).replace('"', "")).collect()
    };
    let trunk = ["0 sandbox killed", "1 snapshot kept", "2 sandbox killed"];
    let crashed = ["3 fork paused", "3 fork killed", "4 snapshot kept"];
    let forked = ["3 fork running", "4 fork running"];
    assert_eq!(
        shape(None),
        [&trunk[..], &crashed, &forked, &["3 snapshot kept", "4 sandbox running"]].concat()
    );
    assert_eq!(shape(Some(story.forks[2])), [&trunk[..], &forked].concat());
    assert!(matches!(Lineage::read(&story.node.history(), Some(1.into())), Err(Error::NoSandbox(_))));

    let drawing = Lineage::read(&story.node.history(), Some(story.parent)).unwrap().to_string();
    assert!(drawing.contains(&format!("\n      │  └─ fork {}", story.grandchild)), "{drawing}");
}

#[test]
fn long_chain_of_forks_is_drawn_at_a_bounded_width() {
    let mut node = Node::new(Retention::Everything);
    let mut tip = node.create(None);
    for _ in 0..40 {
        let child = node.fork(tip, 1)[0];
        node.kill(std::mem::replace(&mut tip, child));
    }
    let drawing = Lineage::read(&node.history(), None).unwrap().to_string();
    assert!(drawing.contains(&format!("(depth 40) fork {tip}")));
    assert!(drawing.lines().all(|line| line.chars().count() < 170));
}

#[test]
fn verify_finds_a_checkpoint_that_replay_does_not_give() {
    let node = Story::new(Retention::Everything).node;
    let verdict = verify(&node.history(), None).unwrap();
    assert!(verdict.is_sound());
    assert_eq!(verdict.to_json()["checkpoints_replayed"], verdict.to_json()["checkpoints"]);

    node.journal.checkpointer().write(&node.states[3].encode()).unwrap();
    let verdict = verify(&node.history(), None).unwrap();
    assert!(!verdict.is_sound());
    assert!(verdict.to_string().contains(&format!("checkpoint at {}", node.journal.last())));
}

#[test]
fn verify_reports_each_impossible_event_with_its_position() {
    let Story { mut node, parent, forks, .. } = Story::new(Retention::Everything);
    let ended = SandboxEvent::TimeoutSet { sandbox: parent, deadline: node.now };
    let unasked = SandboxEvent::Resumed { sandbox: forks[0], op: node.id(), deadline: node.now };
    let batch = [ended, unasked].map(|event| {
        Record { at: node.now, actor: Actor::Node, owner: Owner::Client, event: event.into() }.encode()
    });
    let last = node.journal.append(&batch, Space::Ordinary).unwrap().0;

    let verdict = verify(&node.history(), None).unwrap();
    let problems = [(last - 1, "timeout_set"), (last, "resumed")].map(|(lsn, kind)| {
        json!({ "message": format!("at record {lsn}, the event {kind} is impossible in the state before it") })
    });
    assert_eq!((verdict.is_sound(), &verdict.to_json()["problems"]), (false, &json!(problems)));
    assert_eq!(node.history().state_at(Point::End).unwrap().state, *node.state);
}

#[test]
fn verify_finds_an_undecodable_record_and_refuses_a_newer_one() {
    let mut node = Node::new(Retention::Everything);
    node.journal.append(&[[1, 0, 9]], Space::Ordinary).unwrap();
    assert!(verify(&node.history(), None).unwrap().to_string().contains("cannot decode record 1"));

    let mut node = Node::new(Retention::Everything);
    node.journal.append(&[[255, 255]], Space::Ordinary).unwrap();
    assert!(matches!(verify(&node.history(), None), Err(Error::Record(Lsn(1), DecodeError::Newer(_)))));
}

#[test]
fn kept_head_exposes_a_journal_rewritten_with_valid_checksums() {
    let node = Story::new(Retention::Everything).node;
    let kept = Anchor(node.journal.head());
    let confirms =
        |node: &Node, anchor| verify(&node.history(), Some(anchor)).unwrap().to_json()["confirmed"].is_u64();
    assert!(confirms(&node, kept) && confirms(&node, Anchor(Head::default())));

    let forgeries: [fn(&mut Vec<Record>); 4] = [
        |records| records[0].actor = Actor::Node,
        |records| drop(records.remove(5)),
        |records| drop(records.pop()),
        |records| records.swap(10, 11),
    ];
    for forge in forgeries {
        let mut forged = Vec::from_iter(records(&node.history()).into_iter().map(|(_, it)| {
            let Envelope { at, actor, owner, .. } = it.envelope;
            Record { at, actor, owner, event: it.event.unwrap() }
        }));
        forge(&mut forged);
        let mut copy = Node::new(Retention::Everything);
        copy.journal.append(&forged.iter().map(Record::encode).collect::<Vec<_>>(), Space::Ordinary).unwrap();
        assert!(!confirms(&copy, kept));
        assert!(!verify(&copy.history(), Some(kept)).unwrap().is_sound());
    }
}

#[test]
fn sandbox_that_moves_away_and_back_is_never_shown_as_killed() {
    let mut node = Node::new(Retention::Everything);
    let (sandbox, op) = (node.create(None), node.id());
    let to = Destination { node: HOSTILE.into(), url: "http://b".into() };
    node.run(MoveCommand::Move { sandbox, op, to });
    let offered = MoveCommand::Offered { sandbox, op, refusal: None };
    node.run(offered.clone());
    node.commit(&Actor::Node, Command::Timer { lane: Lane::Move(sandbox), seed: 99.into() });
    node.finish_steps();
    for ahead in [true, false] {
        node.run(MoveCommand::Packed { op, ahead, failure: None });
        node.run(offered.clone());
    }
    node.checkpoint();
    let state_in_tree =
        |node: &Node| Lineage::read(&node.history(), Some(sandbox)).unwrap().to_json()[0]["state"].take();
    assert_eq!(state_in_tree(&node), "moved");
    let table = node.history().state_at(Point::End).unwrap().to_string();
    assert!(table.contains(&format!("{sandbox}  yes")) && !table.contains('\u{1b}'), "{table}");

    let Departure { mut passport, image, .. } = node.state.departure(sandbox).unwrap().1.clone();
    passport.epoch += 1;
    let (release, shared) =
        (Release { from: "b".into(), serial: 1, confirmed_below: 1 }, image.layers().collect());
    let op = node.id();
    node.run(MoveCommand::Arrive { op, arrival: Box::new(Arrival { release, passport, image }), shared });
    assert_eq!(state_in_tree(&node), "running");
    let all = records(&node.history());
    let (lsn, record) = all.iter().find(|(_, record)| record.envelope.kind == "moved_in").unwrap();
    let event = describe(*lsn, record);
    let fields = json!([event["sandbox"], event["from"], event["epoch"], event["spec"]["env"]]);
    assert_eq!(fields, json!([sandbox.to_string(), "b", 2, "[sealed]"]));
}
