//! The thread that writes checkpoints.
//!
//! It keeps a state of its own by applying the engine's records, because copying the engine's
//! would stop every commit for as long as the state is large.

use std::{
    io, mem,
    sync::mpsc::{self, Receiver, Sender},
    thread::{self, JoinHandle},
};

use aenv_journal::{Checkpointer, Disk};
use aenv_statemachine::{Record, State, apply};

/// The thread is woken for this many records, and not for each commit.
const PARCEL: usize = 256;

/// Records, and the checkpoint that is due after the last of them.
type Parcel<D> = (Vec<Record>, Option<Checkpointer<D>>);

pub(super) struct Checkpoints<D: Disk> {
    unsent: Vec<Record>,
    parcels: Sender<Parcel<D>>,
    thread: JoinHandle<()>,
}

impl<D: Disk> Checkpoints<D> {
    pub(super) fn start(state: State) -> io::Result<Self> {
        let (parcels, arrivals) = mpsc::channel();
        let thread =
            thread::Builder::new().name("checkpoint".into()).spawn(move || follow(state, &arrivals))?;
        Ok(Self { unsent: Vec::new(), parcels, thread })
    }

    /// Takes every durable record, in order.
    pub(super) fn push(&mut self, records: Vec<Record>, due: Option<Checkpointer<D>>) {
        self.unsent.extend(records);
        if due.is_some() || self.unsent.len() >= PARCEL {
            drop(self.parcels.send((mem::take(&mut self.unsent), due)));
        }
    }

    /// Waits for the checkpoints that are due, which share the journal's lock.
    pub(super) fn finish(self) {
        drop(self.parcels);
        drop(self.thread.join());
    }
}

fn follow<D: Disk>(mut state: State, arrivals: &Receiver<Parcel<D>>) {
    while let Ok(first) = arrivals.recv() {
        let parcels: Vec<_> = [first].into_iter().chain(arrivals.try_iter()).collect();
        // Of those that fell due while the last was written, only the newest is worth writing.
        let newest = parcels.iter().rposition(|(_, due)| due.is_some());
        for (index, (records, due)) in parcels.into_iter().enumerate() {
            records.iter().for_each(|record| drop(apply(&mut state, record)));
            if let Some(checkpointer) = due.filter(|_| newest == Some(index))
                && let Err(error) = checkpointer.write(&state.encode())
            {
                tracing::warn!(%error, "a checkpoint failed; the next one will catch up");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use aenv_journal::{Journal, Options, Space, sim::SimDisk};
    use aenv_statemachine::{Actor, BuildEvent, Owner, Timestamp};

    use super::*;

    #[test]
    fn checkpoint_holds_the_records_up_to_its_position_and_no_later_one() {
        let disk = SimDisk::new(0);
        let (mut journal, _) = Journal::open(disk.clone(), Options::default()).unwrap();
        let mut checkpoints = Checkpoints::start(State::default()).unwrap();
        let mut expected = State::default();
        for position in 1..=1000 {
            let event = BuildEvent::VisibilitySet { template: position.to_string(), public: true }.into();
            let record = Record { at: Timestamp(0), actor: Actor::Node, owner: Owner::Client, event };
            journal.append(&[record.encode()], Space::Ordinary).unwrap();
            if position <= 600 {
                apply(&mut expected, &record).unwrap();
            }
            checkpoints.push(vec![record], [7, 599, 600].contains(&position).then(|| journal.checkpointer()));
        }
        checkpoints.finish();
        drop(journal);
        let (position, state) = Journal::open(disk, Options::default()).unwrap().1.checkpoint.unwrap();
        assert_eq!((position.0, State::decode(&state).unwrap()), (600, expected));
    }
}
