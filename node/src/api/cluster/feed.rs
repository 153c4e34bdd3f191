//! The feed: what the node owns, and then what changes.
//!
//! A line is made only when the connection can take it, from the position of the line before. So
//! nothing queues for a slow reader: its next line covers more, or everything.

use std::time::Duration;

use aenv_journal::Lsn;
use aenv_protocol::{
    api::Lines,
    cluster::{Feed, FeedStart, Owned, Status, Template},
};
use aenv_statemachine::{Sandbox, Snapshot, State};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout_at};

use super::*;
use crate::{
    build::Resize,
    engine::{Changes, listed_epoch},
    executor::platform,
};

/// Readers are promised a line a second.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// Changes within this time share a line.
const GATHER: Duration = Duration::from_millis(10);

pub(in crate::api) async fn get(
    InCluster(member): InCluster,
    Query(start): Query<FeedStart, false>,
) -> Result<Lines<Feed>> {
    let seen = start.after.map(Lsn).filter(|_| start.journal.as_ref() == Some(&member.membership.run));
    let (closing, committed) = (member.closing.clone().cancelled_owned(), member.engine.committed());
    let reader = Reader { member, committed, seen, told: None, due: Instant::now() };
    let lines = stream::unfold(reader, |mut reader| async { Some((reader.next().await?, reader)) });
    Ok(Lines::of(lines.take_until(closing)))
}

struct Reader {
    member: Arc<Member>,
    committed: watch::Receiver<Lsn>,
    seen: Option<Lsn>,
    /// The status that it has.
    told: Option<Status>,
    /// When a line is owed, even with no news.
    due: Instant,
}

impl Reader {
    /// Nothing, once the engine has ended.
    async fn next(&mut self) -> Option<Feed> {
        loop {
            if self.told.is_some()
                && let Ok(changed) = timeout_at(self.due, self.committed.changed()).await
            {
                changed.ok()?;
                sleep(GATHER).await;
            }
            self.committed.mark_unchanged();
            let (mut line, status) = {
                let state = self.member.engine.state();
                let status = status::of(&self.member, &state);
                let boots =
                    |it: &Snapshot| it.build.is_some() && Resize::check(it, &self.member.secrets).is_ok();
                (holdings(&state, &self.member.membership.changes, self.seen, boots), status)
            };
            self.seen = Some(Lsn(line.position));
            line.status = (self.told.as_ref() != Some(&status)).then(|| self.told.insert(status).clone());
            if line != (Feed { position: line.position, ..Feed::default() }) || self.due <= Instant::now() {
                self.due = Instant::now() + HEARTBEAT;
                return Some(Feed { journal: self.member.membership.run.clone(), ..line });
            }
        }
    }
}

/// What a reader that has `seen` some position lacks of the sandboxes and templates in `state`.
fn holdings(state: &State, changes: &Changes, seen: Option<Lsn>, boots: impl Fn(&Snapshot) -> bool) -> Feed {
    let template = |snapshot| template(snapshot, &boots);
    let mut line = Feed { position: changes.position().0, ..Feed::default() };
    let Some(changed) = seen.and_then(|seen| changes.since(seen)) else {
        line.reset = true;
        line.added = state.sandboxes().filter_map(|it| owned(state, it)).collect();
        line.templates = state.snapshots().filter_map(template).collect();
        return line;
    };
    for (id, epoch) in changed.sandboxes {
        match state.sandbox(id).and_then(|it| owned(state, it)) {
            Some(owned) => line.added.push(owned),
            None => {
                line.removed.push(Owned { id: id.to_string(), epoch });
                line.released.extend(changed.released.get(&id).map(ToString::to_string));
            }
        }
    }
    for id in changed.templates {
        match state.snapshot(id).and_then(template) {
            Some(template) => line.templates.push(template),
            None => line.dropped_templates.push(id.to_string()),
        }
    }
    line
}

fn owned(state: &State, sandbox: &Sandbox) -> Option<Owned> {
    listed_epoch(state, sandbox).map(|epoch| Owned { id: sandbox.id.to_string(), epoch })
}

fn template(snapshot: &Snapshot, boots: impl Fn(&Snapshot) -> bool) -> Option<Template> {
    snapshot.is_template().then(|| Template {
        id: snapshot.id.to_string(),
        name: snapshot.name.as_ref().map(ToString::to_string),
        memory_mib: snapshot.image.machine.memory_mib.into(),
        platform: snapshot.image.memory.as_ref().map(|memory| platform(&memory.vmm)),
        boots: boots(snapshot),
    })
}

#[cfg(test)]
mod tests {
    use aenv_statemachine::{PauseCause, SandboxCommand, SandboxId, SnapshotName};

    use super::*;
    use crate::{
        engine::rig::{Rig, create},
        secrets::new_id,
    };

    fn after(rig: &Rig, seen: Option<&Feed>) -> Feed {
        holdings(rig.state(), &rig.changes, seen.map(|line| Lsn(line.position)), |_| false)
    }

    fn first_life(id: SandboxId) -> [Owned; 1] {
        [Owned { id: id.to_string(), epoch: 0 }]
    }

    #[test]
    fn line_has_only_what_came_or_went_even_if_it_did_both() {
        let mut rig = Rig::new();
        let old = rig.start();
        let first = after(&rig, None);
        assert!(first.reset && first.added == first_life(old));

        rig.ask(SandboxCommand::Pause {
            sandbox: old,
            op: new_id(),
            cause: PauseCause::Requested,
            disk_only: false,
        })
        .unwrap();
        let (brief, new) = (rig.start(), rig.start());
        rig.ask(SandboxCommand::Kill { sandbox: brief, op: new_id() }).unwrap();
        let second = after(&rig, Some(&first));
        assert!(!second.reset && second.added == first_life(new) && second.removed == first_life(brief));
        assert_eq!(after(&rig, Some(&second)), Feed { position: rig.engine.last().0, ..Feed::default() });
    }

    #[test]
    fn reader_that_is_far_behind_or_ahead_is_told_everything() {
        let mut rig = Rig::new();
        let first = after(&rig, None);
        rig.start();
        let second = after(&rig, Some(&first));
        rig.ask_all((0..16).map(|_| create(new_id(), None)));
        let summary = |line: Feed| (line.reset, line.added.len());
        assert_eq!(summary(after(&rig, Some(&second))), (false, 16));
        assert_eq!(summary(after(&rig, Some(&first))), (true, 17));
        assert_eq!(summary(after(&rig, Some(&Feed { position: 999, ..Feed::default() }))), (true, 17));
    }

    #[test]
    fn build_is_load_and_no_more() {
        let mut rig = Rig::new();
        let (first, sandbox) = (after(&rig, None), new_id());
        let mut build = create(sandbox, None);
        if let SandboxCommand::Create { owner, .. } = &mut build {
            *owner = aenv_statemachine::Owner::Flush;
        }
        rig.ask(build).unwrap();
        rig.ask(SandboxCommand::Snapshot { sandbox, op: new_id(), name: None, key: None, disk_only: false })
            .unwrap();
        let everything = after(&rig, None);
        assert!(everything.added.is_empty() && everything.templates.is_empty());
        assert_eq!(rig.state().occupancy().active, 1);
        rig.ask(SandboxCommand::Kill { sandbox, op: new_id() }).unwrap();
        assert_eq!(after(&rig, Some(&first)), Feed { position: rig.engine.last().0, ..Feed::default() });
    }

    #[test]
    fn template_that_loses_its_name_is_dropped() {
        let mut rig = Rig::new();
        let sandbox = rig.start();
        let name = Some(SnapshotName { name: "t".into(), tag: "v1".into() });
        let snapshot = || SandboxCommand::Snapshot {
            sandbox,
            op: new_id(),
            name: name.clone(),
            key: None,
            disk_only: false,
        };
        rig.ask(snapshot()).unwrap();
        let first = after(&rig, None);
        rig.ask(snapshot()).unwrap();
        let second = after(&rig, Some(&first));
        assert_eq!(second.dropped_templates, [first.templates[0].id.clone()]);
        assert_eq!(second.templates, after(&rig, None).templates);
        assert_eq!(second.templates[0].name.as_deref(), Some("t:v1"));
    }
}
