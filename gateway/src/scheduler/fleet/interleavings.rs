//! Schedules, starts, settles, kills and feeds in random orders, against nodes that refuse nothing.

use std::collections::{BTreeMap, VecDeque};

use aenv_protocol::cluster::{Address, Feed, Load, Owned, Status};
use fastrand::Rng;

use super::{
    Fleet,
    tests::{STRATEGIES, at, status},
};
use crate::scheduler::{Placement, Want};

const CAPACITY: Load = Load { sandboxes: 6, memory_mib: 1000 };

#[derive(Default)]
struct Node {
    /// The memory of each sandbox.
    running: BTreeMap<String, u64>,
    /// Lines that the scheduler has yet to read.
    unread: VecDeque<Feed>,
}

impl Node {
    fn write(&mut self, line: Feed) {
        let load = Load { sandboxes: self.running.len() as u64, memory_mib: self.running.values().sum() };
        assert!(load.sandboxes <= CAPACITY.sandboxes && load.memory_mib <= CAPACITY.memory_mib, "{load:?}");
        self.unread.push_back(Feed { status: Some(Status { capacity: CAPACITY, load, ..status() }), ..line });
    }

    fn kill(&mut self, id: &str) {
        if self.running.remove(id).is_some() {
            self.write(Feed { removed: vec![owned(id)], ..Feed::default() });
        }
    }
}

struct Request {
    placement: Placement,
    memory_mib: u64,
    created: Vec<(String, Address)>,
}

fn owned(id: &str) -> Owned {
    Owned { id: id.into(), epoch: 0 }
}

/// Gives how many sandboxes started, and how many requests found no room.
fn run(seed: u64) -> (usize, usize) {
    let (mut random, fleet) = (Rng::with_seed(seed), Fleet::default());
    fastrand::seed(seed);
    let strategy = random.choice(STRATEGIES).unwrap();
    let mut nodes: BTreeMap<_, _> = ["a", "b", "c"].map(|id| (id, Node::default())).into();
    nodes.values_mut().for_each(|node| node.write(Feed::default()));
    let (mut requests, mut started, mut refused) = (Vec::<Request>::new(), 0, 0);
    let lag = random.u32(0..12);
    for _ in 0..400 {
        let (name, node) = random.choice(&mut nodes).unwrap();
        let request = random.choice(0..requests.len());
        match (random.u32(0..16 + lag), request) {
            (0..3, _) => {
                let (count, memory_mib) = (random.u32(1..5), random.u64(1..5) * 100);
                let prefer = random.bool().then(|| name.to_string());
                let want = Want { count, memory_mib: Some(memory_mib), prefer, ..Want::default() };
                let Ok(placement) = fleet.reserve(strategy, &want) else {
                    refused += 1;
                    continue;
                };
                assert_eq!(placement.shares.iter().map(|share| share.count).sum::<u32>(), count);
                requests.push(Request { placement, memory_mib, created: Vec::new() });
            }
            (3..9, Some(at)) => {
                let Request { placement, memory_mib, created } = &mut requests[at];
                let Some(share) = placement.shares.iter_mut().find(|share| share.count > 0) else {
                    let request = requests.swap_remove(at);
                    fleet.settle(request.placement.reservation, &request.created);
                    continue;
                };
                let (node, id) = (nodes.get_mut(&*share.to.node).unwrap(), format!("{started:032x}"));
                (share.count, started) = (share.count - 1, started + 1);
                node.running.insert(id.clone(), *memory_mib);
                node.write(Feed { added: vec![owned(&id)], ..Feed::default() });
                if random.u8(..8) == 0 { node.kill(&id) } else { created.push((id, share.to.clone())) }
            }
            (9, Some(at)) => {
                let request = requests.swap_remove(at);
                fleet.settle(request.placement.reservation, &request.created);
            }
            (10..12, _) => node.kill(&random.choice(node.running.keys()).cloned().unwrap_or_default()),
            (12, _) if random.u8(..4) == 0 => {
                node.unread.clear();
                let added = node.running.keys().map(|id| owned(id)).collect();
                node.write(Feed { reset: true, added, ..Feed::default() });
            }
            _ => node.unread.pop_front().into_iter().for_each(|line| fleet.apply(&at(name), line)),
        }
    }
    (started, refused)
}

#[tokio::test(start_paused = true)]
async fn no_interleaving_overfills_a_node() {
    let outcome = |seed| std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
    let (started, refused): (Vec<_>, Vec<_>) = (0..300).map(outcome).unzip();
    // Otherwise the nodes were never near full, and nothing was shown.
    assert!(started.iter().sum::<usize>() > 3000 && refused.iter().sum::<usize>() > 3000);
}
