//! How large a warm pool should be: one more for each request that found none, and one fewer
//! for each entry that nobody took. The newest is taken first, so that the surplus grows old.

use std::time::{Duration, Instant};

const FIRST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) low: usize,
    pub(super) high: usize,
    pub(super) idle: Duration,
}

#[derive(Default)]
pub(super) struct Demand {
    target: usize,
    asked_at: Option<Instant>,
    /// After entries have failed: how long none is made, and since when.
    rest: Option<(Duration, Instant)>,
}

impl Demand {
    /// A lone request makes no pool: most snapshots are started once.
    pub(super) fn asked(&mut self, now: Instant, was_served: bool, limits: Limits) {
        if !self.is_current(now, limits) {
            self.target = 0;
        } else if !was_served {
            self.target = (self.target + 1).clamp(limits.low, limits.high);
        }
        self.asked_at = Some(now);
    }

    pub(super) fn went_unused(&mut self, limits: Limits) {
        self.target = self.target.saturating_sub(1).max(limits.low.min(self.target));
    }

    pub(super) fn made(&mut self) {
        self.rest = None;
    }

    /// Entries that were made side by side fail together, which counts once.
    pub(super) fn failed(&mut self, now: Instant) {
        if !self.is_resting(now) {
            let rest = self.rest.map_or(FIRST_REST, |(rest, _)| LONGEST_REST.min(rest * 2));
            self.rest = Some((rest, now));
        }
    }

    fn is_resting(&self, now: Instant) -> bool {
        self.rest.is_some_and(|(rest, since)| now < since + rest)
    }

    pub(super) fn is_current(&self, now: Instant, limits: Limits) -> bool {
        self.asked_at.is_some_and(|at| now.duration_since(at) < limits.idle)
    }

    /// How many to make, when there are `present` already.
    pub(super) fn lacks(&self, present: usize, now: Instant, limits: Limits) -> usize {
        if self.is_resting(now) || !self.is_current(now, limits) {
            0
        } else {
            self.target.saturating_sub(present)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { low: 2, high: 5, idle: Duration::from_secs(60) };

    fn after_misses(count: usize, now: Instant) -> Demand {
        let mut demand = Demand::default();
        (0..count).for_each(|_| demand.asked(now, false, LIMITS));
        demand
    }

    #[test]
    fn pool_begins_at_the_second_request_and_grows_with_misses_to_its_limit() {
        let now = Instant::now();
        assert_eq!([1, 2, 3, 99].map(|misses| after_misses(misses, now).lacks(0, now, LIMITS)), [0, 2, 3, 5]);
    }

    #[test]
    fn surplus_goes_and_so_does_a_pool_that_nobody_asks_for() {
        let now = Instant::now();
        let mut demand = after_misses(9, now);
        demand.asked(now, true, LIMITS);
        (0..9).for_each(|_| demand.went_unused(LIMITS));
        assert_eq!(demand.lacks(0, now, LIMITS), 2);
        let later = now + LIMITS.idle;
        assert_eq!(demand.lacks(0, later, LIMITS), 0);
        demand.asked(later, false, LIMITS);
        assert_eq!(demand.lacks(0, later, LIMITS), 0);
    }

    #[test]
    fn each_failure_after_a_rest_doubles_it() {
        let now = Instant::now();
        let mut demand = after_misses(2, now);
        [0, 0, 0, 1, 2, 3].into_iter().for_each(|secs| demand.failed(now + Duration::from_secs(secs)));
        assert_eq!([6, 7].map(|secs| demand.lacks(0, now + Duration::from_secs(secs), LIMITS)), [0, 2]);
    }
}
