//! Holding still the guests that grow into the last of the host's memory, before its kernel kills one.
//!
//! A guest is held by a signal to its VMM, which needs neither that VMM's help nor a descriptor.

use std::{collections::HashMap, mem};

use crate::{Identity, Process, Reading};

/// What each VMM had, in KiB, when the host entered its last margin.
#[derive(Default)]
pub struct Brake(HashMap<Identity, u64>);

impl Brake {
    /// Whether there is anything to do, so that its caller need not list the VMMs otherwise.
    pub fn is_needed(&self, reading: Reading) -> bool {
        reading.room < reading.margin() || !self.0.is_empty()
    }

    /// Whether each of `running` is to be held. They share half of the margin, so an idle guest still answers.
    /// Below that, all are held.
    pub fn holds(&mut self, reading: Reading, running: &[&Process]) -> Vec<bool> {
        let sizes = running.iter().map(|it| (it.identity.clone(), it.private_kib()));
        self.judge(reading, sizes)
    }

    fn judge(
        &mut self,
        reading: Reading,
        sizes: impl ExactSizeIterator<Item = (Identity, Option<u64>)>,
    ) -> Vec<bool> {
        let (before, margin) = (mem::take(&mut self.0), reading.margin());
        if reading.room >= margin {
            return vec![false; sizes.len()];
        }
        let share = (margin << 10) / 2 / sizes.len().max(1) as u64;
        let is_held = |(identity, now): (Identity, Option<u64>)| {
            let then = before.get(&identity).copied().or(now).unwrap_or(0);
            self.0.insert(identity, then);
            reading.room < margin / 2 || now.is_none_or(|now| now > then + share)
        };
        sizes.map(is_held).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_guest_that_grows_in_the_last_margin_is_held_until_there_is_room() {
        let mut brake = Brake::default();
        let mut look = |room, sizes: [u64; 2]| {
            let identity =
                |pid| serde_json::from_value(serde_json::json!({"pid": pid, "started": 0, "boot_id": ""}));
            let sizes =
                sizes.into_iter().enumerate().map(|(pid, mib)| (identity(pid).unwrap(), Some(mib << 10)));
            brake.judge(Reading { room, budget: 1024, ..Reading::default() }, sizes)
        };
        assert_eq!(look(96, [0, 0]), [false, false]);
        assert_eq!(look(95, [500, 40]), [false, false]);
        assert_eq!(look(69, [525, 41]), [true, false]);
        assert_eq!(look(47, [525, 41]), [true, true]);
        assert_eq!(look(96, [525, 41]), [false, false]);
    }
}
