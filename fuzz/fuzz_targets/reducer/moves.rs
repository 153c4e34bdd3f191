//! Moves from this node, and sandboxes that come back to it.

use aenv_statemachine::*;

use crate::{
    World, idempotency, pick,
    step::{Move, Pick},
};

fn node(name: bool, new_url: bool) -> Destination {
    Destination { node: name.to_string(), url: new_url.to_string() }
}

impl World {
    pub fn move_command(&mut self, n: Pick, step: Move, new: OpId) -> Option<Command> {
        let sandbox = pick(&self.sandboxes, n)?;
        let op = self.state.move_of(sandbox).map_or(new, |it| it.op);
        let failure = Failure { kind: FailureKind::Unreachable, message: "failed".into() };
        Some(match step {
            Move::Save => Command::Save { sandbox, op: new },
            Move::Request { to, new_url } => Command::Move { sandbox, op: new, to: node(to, new_url) },
            Move::Spread { to, count, key } => {
                let children: Vec<_> = (0..count % 4).map(|_| self.new_sandbox()).collect();
                let away = children.iter().skip(usize::from(count / 4 % 2));
                let (moves, key) = (away.map(|child| (*child, node(to, false))).collect(), idempotency(key));
                Command::Spread {
                    sandbox,
                    op: new,
                    children,
                    moves,
                    ttl: Seconds(60),
                    allow_paused: true,
                    key,
                }
            }
            Move::Hold => Command::Hold { sandbox, op },
            Move::Release => Command::Release { sandbox, op },
            Move::Abandon => Command::Abandon { sandbox, op, failure },
            Move::Confirm { failed } => {
                Command::Confirmed { sandbox, op, failure: failed.then_some(failure) }
            }
            Move::Overdue => Command::Overdue { sandbox },
            Move::Clear => Command::Cleared { op: pick(&self.state.parcels().collect::<Vec<_>>(), n)? },
            Move::Return { share } => {
                let Departure { serial, mut passport, mut image, .. } = pick(&self.departures, n)?;
                // The other node has started it, if it was a fork's child.
                if matches!(passport.afterwards, Afterwards::Start(_)) {
                    passport.afterwards = Afterwards::Resume;
                }
                passport.epoch += 1;
                let shared = image.layers().filter(|_| share).collect();
                let disks = image.disks.iter_mut().flat_map(|disk| &mut disk.layers);
                let memory =
                    image.memory.iter_mut().flat_map(|it| it.layers.iter_mut().chain([&mut it.vm_state]));
                disks.chain(memory).filter(|_| !share).for_each(|layer| layer.op = self.id());
                let release = Release { from: "other".into(), serial, confirmed_below: 0 };
                Command::Arrive { op: new, arrival: Box::new(Arrival { release, passport, image }), shared }
            }
        })
    }
}
