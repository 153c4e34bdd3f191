//! Whether a client may start one more guest here.
//!
//! Only a decision that starts a guest is looked at: a repeated idempotency key, or a connect to a
//! running sandbox, has no such event. What the node starts for itself, such as a build, counts and
//! is never refused.

use std::sync::Arc;

use crate::{Command, Event, Live, Phase, SandboxCommand, SandboxEvent, State, Volatile};

/// What a guest takes of the host as it starts, however large it is.
pub(super) const STARTING_MIB: u64 = 64;
/// The same of the host's disk. A guest that boots with its writes held never comes up.
const STARTING_DISK_MIB: u64 = 16;

/// Why a guest was not started.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoom {
    #[error("this node is draining, and starts no sandbox")]
    Draining,
    #[error("a sandbox of {wanted} MiB can never start on this node, whose max_memory_mib is {most}")]
    TooLarge { wanted: u32, most: u64 },
    #[error("this node has no room for {wanted} more: it runs {used} sandboxes, and max_sandboxes is {most}")]
    Sandboxes { wanted: u64, used: u64, most: u64 },
    #[error(
        "this node has no room for {wanted} MiB: its sandboxes have {used}, and max_memory_mib is {most}"
    )]
    Memory { wanted: u64, used: u64, most: u64 },
    #[error(
        "this node has no room for {wanted} more: its host has {spare} MiB left above reserved_memory_mib"
    )]
    Host { wanted: u64, spare: u64 },
    #[error("this node has no room for {wanted} more: its sandboxes take turns in its memory already")]
    Sleepers { wanted: u64 },
    #[error(
        "this node's disk has no room for {wanted} more: {free} MiB are free, and reserved_disk_mib is {reserved}{}",
        holders.as_ref().map(|it| format!(". Most of it is taken by {it}")).unwrap_or_default()
    )]
    Disk { wanted: u64, free: u64, reserved: u64, holders: Option<Arc<str>> },
}

impl NoRoom {
    /// The guests, and the memory of each, for which there was no room, unless there never will be.
    fn shortfall(&self) -> Option<(u64, u32)> {
        match *self {
            Self::Sandboxes { wanted, most, .. } if wanted <= most => Some((wanted, 0)),
            Self::Memory { wanted, most, .. } if wanted <= most => Some((1, wanted.try_into().ok()?)),
            Self::Host { wanted, .. } | Self::Sleepers { wanted } | Self::Disk { wanted, .. } => {
                Some((wanted, 0))
            }
            _ => None,
        }
    }

    /// Whether waiting can help.
    pub fn may_pass(&self) -> bool {
        self.shortfall().is_some()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Readings {
    /// What the host has left, less the shares of the guests that were let in since.
    spare_mib: Option<u64>,
    /// The guests that are starting, whose shares of the disk its reading may not show yet.
    starting: u64,
    pub(super) free_disk_mib: Option<u64>,
    pub(super) disk_holders: Option<Arc<str>>,
}

impl Readings {
    pub(super) fn observe(&mut self, spare_mib: u64, starting: u64) {
        (self.spare_mib, self.starting) = (Some(spare_mib), 0);
        self.take(starting);
    }

    /// Whether one more guest fits.
    pub(super) fn has_spare(&self) -> bool {
        self.spare_mib.is_some_and(|spare| spare >= STARTING_MIB)
    }

    pub(super) fn take(&mut self, guests: u64) {
        if let Some(spare) = &mut self.spare_mib {
            *spare = spare.saturating_sub(guests.saturating_mul(STARTING_MIB));
            self.starting = self.starting.saturating_add(guests);
        }
    }
}

impl Volatile {
    pub(crate) fn has_room(&self, state: &State, count: u64, memory_mib: u32) -> Result<(), NoRoom> {
        let (mut used, wanted) = (state.occupancy(), count * u64::from(memory_mib));
        for mib in self.moves.offers.values().filter_map(|it| it.memory_mib) {
            (used.active, used.memory_mib) = (used.active + 1, used.memory_mib + u64::from(mib));
        }
        let passed = |most: Option<u32>, sum| most.map(u64::from).filter(|most| sum > *most);
        if state.is_draining() {
            Err(NoRoom::Draining)
        } else if let Some(most) = passed(self.policy.max_memory_mib, memory_mib.into()) {
            Err(NoRoom::TooLarge { wanted: memory_mib, most })
        } else if let Some(most) = passed(self.policy.max_sandboxes, used.active + count) {
            Err(NoRoom::Sandboxes { wanted: count, used: used.active, most })
        } else if let Some(most) = passed(self.policy.max_memory_mib, used.memory_mib + wanted) {
            Err(NoRoom::Memory { wanted, used: used.memory_mib, most })
        } else if let Some(spare) = self.host.spare_mib.filter(|spare| *spare < count * STARTING_MIB) {
            Err(NoRoom::Host { wanted: count, spare })
        } else if self.turns.is_overcommitted {
            Err(NoRoom::Sleepers { wanted: count })
        } else {
            self.has_disk(count, self.host.starting)
        }
    }

    fn has_disk(&self, wanted: u64, starting: u64) -> Result<(), NoRoom> {
        let reserved = self.policy.reserved_disk_mib;
        let needed = wanted.saturating_add(starting).saturating_mul(STARTING_DISK_MIB);
        match self.host.free_disk_mib.filter(|free| free.saturating_sub(reserved) < needed) {
            Some(free) => {
                Err(NoRoom::Disk { wanted, free, reserved, holders: self.host.disk_holders.clone() })
            }
            None => Ok(()),
        }
    }
}

impl Live {
    /// Whether the disk has room for one more guest. If not, guests' writes are held, or soon will be.
    pub fn has_disk(&self) -> Result<(), NoRoom> {
        self.volatile.has_disk(1, 0)
    }

    /// Whether `count` more guests of `memory_mib` each fit. Outside a decision, this is only a forecast.
    pub fn has_room(&self, count: u64, memory_mib: u32) -> Result<(), NoRoom> {
        self.volatile.has_room(&self.state, count, memory_mib)
    }

    /// Whether a start that was refused for `why` is to wait on. Once this is false, deciding it again may
    /// give another answer, or no better one will come.
    pub fn keeps_waiting(&self, command: &Command, why: &NoRoom) -> bool {
        use SandboxCommand::{Connect, Create, Fork, Resume};
        let is_moot = match command {
            Command::Sandbox(Create { key: Some(it), .. } | Fork { key: Some(it), .. })
                if self.knows_key(&it.key) =>
            {
                true
            }
            Command::Sandbox(Fork { sandbox, .. }) => self.sandbox(*sandbox).is_none(),
            Command::Sandbox(Connect { sandbox, .. } | Resume { sandbox, .. }) => {
                self.sandbox(*sandbox).is_none_or(|it| it.phase != Phase::Paused)
            }
            _ => false,
        };
        let is_full = |(count, mib)| self.has_room(count, mib).is_err_and(|now| now.may_pass());
        !is_moot && !self.volatile.is_stopping && why.shortfall().is_some_and(is_full)
    }

    /// `events` are a client's decision, and the state is yet without them.
    pub(crate) fn admit(&mut self, events: &[Event]) -> Result<(), NoRoom> {
        let Some((count @ 1.., memory_mib)) = events.iter().find_map(|event| started(self, event)) else {
            return Ok(());
        };
        self.has_room(count, memory_mib).map(|()| self.volatile.host.take(count))
    }
}

/// How many guests an event starts here, and the memory of each.
fn started(state: &State, event: &Event) -> Option<(u64, u32)> {
    let Event::Sandbox(event) = event else { return None };
    let (count, image) = match event {
        SandboxEvent::CreateRequested { image: Some(image), .. } => (1, &**image),
        SandboxEvent::CreateRequested { template: Some(it), .. } => (1, &state.snapshot(it.id)?.image),
        SandboxEvent::ResumeRequested { sandbox, .. } => (1, &state.sandbox(*sandbox)?.checkpoint),
        SandboxEvent::ForkRequested { sandbox, children, moves, .. } => {
            (children.len() - moves.len(), &state.sandbox(*sandbox)?.checkpoint)
        }
        _ => return None,
    };
    Some((count as u64, image.machine.memory_mib))
}

#[cfg(test)]
mod tests {
    use super::STARTING_MIB;
    use crate::{testing::*, *};

    fn refusal(world: &mut World, command: SandboxCommand) -> Option<NoRoom> {
        if let Err(Refusal::NoRoom(why)) = world.ask(command) { Some(why) } else { None }
    }

    fn burst(world: &mut World) -> Vec<NoRoom> {
        let create = |_| {
            let create = world.create_command(None).1;
            refusal(world, create)
        };
        (0..20).filter_map(create).collect()
    }

    #[test]
    fn burst_fills_the_node_exactly_and_journals_nothing_for_the_rest() {
        for (max_sandboxes, max_memory_mib) in [(Some(3), None), (None, Some(4 * 256 - 1))] {
            let mut world = World::new();
            world.configure(Policy { max_sandboxes, max_memory_mib, ..Policy::default() });
            world.journal.clear();
            assert_eq!((burst(&mut world).len(), world.journal.len()), (17, 3));
        }
    }

    #[test]
    fn burst_stops_at_what_the_host_has_left_until_it_has_more() {
        let mut world = World::new();
        world.finish(HostCommand::Observe { spare_mib: 5 * STARTING_MIB, starting: 2 });
        assert_eq!(burst(&mut world), vec![NoRoom::Host { wanted: 1, spare: 0 }; 17]);
        world.finish(HostCommand::Observe { spare_mib: STARTING_MIB, starting: 0 });
        assert_eq!(burst(&mut world).len(), 19);
    }

    #[test]
    fn nothing_starts_within_the_disks_reserve_and_the_refusal_says_what_holds_the_space() {
        let mut world = World::new();
        world.configure(Policy { reserved_disk_mib: 100, ..Policy::default() });
        world.finish(HostCommand::ObserveDisk { free_mib: 115, holders: Some("snapshots (9 MiB)".into()) });
        let refusals = burst(&mut world);
        assert_eq!(refusals.len(), 20);
        let expected =
            "115 MiB are free, and reserved_disk_mib is 100. Most of it is taken by snapshots (9 MiB)";
        assert!(refusals[0].to_string().ends_with(expected), "{}", refusals[0]);
        world.finish(HostCommand::ObserveDisk { free_mib: 100 + 3 * 16, holders: None });
        world.finish(HostCommand::Observe { spare_mib: 1 << 20, starting: 1 });
        assert_eq!(burst(&mut world).len(), 18);
    }

    #[test]
    fn fork_is_refused_whole_and_keeps_room_for_its_children_here_while_it_captures() {
        let mut world = World::new();
        world.configure(Policy { max_sandboxes: Some(2), ..Policy::default() });
        let sandbox = world.create();
        let fork = world.fork_command(sandbox, false).1;
        assert_eq!(refusal(&mut world, fork), Some(NoRoom::Sandboxes { wanted: 2, used: 1, most: 2 }));
        let spread = world.spread_command(sandbox, &["b"; 3], None).2;
        assert_eq!((refusal(&mut world, spread), burst(&mut world).len()), (None, 20));
    }

    #[test]
    fn draining_node_answers_repeats_and_winds_down_but_starts_guests_only_for_itself() {
        let mut world = World::new();
        let key = || Some(Idempotency { key: "k".into(), fingerprint: [0; 32] });
        let [(sandbox, first), (_, repeat)] = [(); 2].map(|()| world.create_command(key()));
        world.finish(first);
        world.finish(HostCommand::SetDraining { draining: true });
        world.restart();
        assert_eq!((refusal(&mut world, repeat), burst(&mut world)), (None, vec![NoRoom::Draining; 20]));

        let connect =
            SandboxCommand::Connect { sandbox, op: world.id(), ttl: Seconds(9999), disk_only: false };
        assert_eq!(refusal(&mut world, connect.clone()), None);
        world.begin_pause(sandbox);
        world.settle();
        let resume = SandboxCommand::Resume { sandbox, op: world.id(), ttl: TTL, disk_only: true };
        assert_eq!(
            [connect, resume.clone()].map(|it| refusal(&mut world, it)),
            [const { Some(NoRoom::Draining) }; 2]
        );
        assert!(matches!(world.finish(resume), Outcome::Started(_)));
    }
}
