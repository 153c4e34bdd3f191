//! While no node runs, nobody else would hold the guests that outgrow the host's memory.

use std::{num::NonZero, sync::Arc, thread};

use aenv_vmm::{Brake, Gauge, Process};
use tokio::task::spawn_blocking;

use crate::{Dir, node::Node};

pub(crate) async fn guard_memory(dir: Dir, gauge: Gauge, node: Arc<Node>) {
    loop {
        node.until_away().await;
        let (dir, gauge, node) = (dir.clone(), gauge.clone(), node.clone());
        let _ = spawn_blocking(move || hold_while_away(&dir, &gauge, &node)).await;
    }
}

fn hold_while_away(dir: &Dir, gauge: &Gauge, node: &Node) {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    // No VMM starts meanwhile.
    let (mut brake, mut vmms, mut held) = (Brake::default(), Vec::new(), Vec::new());
    let mut apply = |vmms: &[Process], holds: Vec<bool>| {
        held.resize(vmms.len(), false);
        for ((vmm, was), is) in vmms.iter().zip(&mut held).zip(holds) {
            // One that is held is told again, since a node that is starting lets all go.
            if std::mem::replace(was, is) || is {
                vmm.set_frozen(is);
            }
        }
    };
    while node.is_away() {
        let reading = gauge.read();
        if let Some(reading) = reading.filter(|it| brake.is_needed(*it)) {
            if vmms.is_empty() {
                vmms = dir.guests().flatten().flatten().collect();
            }
            apply(&vmms, brake.holds(reading, &Vec::from_iter(&vmms)));
        }
        thread::sleep(reading.unwrap_or_default().next_look(cores));
    }
    apply(&vmms, vec![false; vmms.len()]);
}
