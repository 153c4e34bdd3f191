//! What holds after every decision, for property tests, the simulation and the fuzzer.

use std::collections::BTreeSet;

use crate::{Child, Phase, State};

impl State {
    /// Names the first invariant that does not hold.
    pub fn check_invariants(&self) -> Result<(), String> {
        let require = |holds: bool, what: &str| if holds { Ok(()) } else { Err(what.to_owned()) };
        require(*self == Self::from(self.stored.clone()), "the indexes follow from the stored state")?;
        require(!self.stored.garbage.iter().any(|layer| self.needs(*layer)), "no needed layer is garbage")?;

        let mut vms = BTreeSet::new();
        for sandbox in self.sandboxes() {
            let paused = matches!(sandbox.phase, Phase::Paused | Phase::Moving { .. });
            let settled = paused || sandbox.phase == Phase::Running;
            require(sandbox.vm.is_none() == paused, "exactly the paused and held sandboxes have no VM")?;
            require(sandbox.vm.is_none_or(|vm| vms.insert(vm)), "no two sandboxes share a VM")?;
            require(sandbox.owed().is_none() == settled, "exactly the unsettled sandboxes owe a step")?;
            require(!paused || sandbox.pinned.is_empty(), "only a VM pins layers")?;
            let is_saved = sandbox.checkpoint.memory.is_some() && sandbox.loose.is_empty() && !paused;
            require(sandbox.asleep || sandbox.idle.is_none(), "only a sleeping sandbox is idle")?;
            require(!sandbox.asleep || is_saved, "a sleeping sandbox is all in its checkpoint")?;
            require(!sandbox.asleep || sandbox.phase.capture().is_none(), "only a guest is captured")?;
            require(!(settled && sandbox.disk_only), "memory is waived for one operation")?;
            require(!paused || sandbox.loose.is_empty(), "a paused sandbox has all of its disk")?;
        }

        for (op, children) in &self.stored.forks {
            let mut starting = children.iter().filter_map(Child::starting).peekable();
            require(starting.peek().is_some(), "an open fork has a child that is starting")?;
            let creating = |id| self.sandbox(id).is_some_and(|child| child.phase.op() == Some(*op));
            let moving = |id| self.move_of(id).is_some_and(|it| it.op == *op);
            require(
                starting.all(|id| creating(id) || moving(id)),
                "a starting child is its fork's to start",
            )?;
        }

        let under_way = BTreeSet::from_iter(
            self.sandboxes().filter_map(|it| it.phase.op()).chain(self.stored.forks.keys().copied()),
        );
        let mut open = self.stored.answers.iter().filter(|(_, answer)| answer.is_none());
        require(open.all(|(op, _)| under_way.contains(op)), "an operation that has ended has an answer")?;

        let mobility = &self.stored.mobility;
        for open in self.moves() {
            let here = self.sandbox(open.sandbox);
            let unborn = || self.sandboxes().any(|parent| parent.phase.capture() == Some(open.op));
            require(mobility.parcels.contains(&open.op), "a move has a parcel")?;
            match &open.departure {
                None => require(here.is_some() || unborn(), "a sandbox is here until it is released")?,
                Some(departure) => {
                    require(here.is_none(), "a released sandbox is not here")?;
                    require(departure.serial <= mobility.last_serial, "no serial is given twice")?;
                }
            }
        }
        for sandbox in self.sandboxes() {
            let Phase::Moving { op, .. } = sandbox.phase else { continue };
            require(self.move_of(sandbox.id).is_some_and(|it| it.op == op), "a held sandbox has a move")?;
        }
        require(mobility.epochs.keys().all(|id| self.sandbox(*id).is_some()), "only an owner has an epoch")?;
        Ok(())
    }
}
