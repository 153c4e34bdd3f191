//! While no node runs, nobody else would hold the guests that outgrow the host's memory.

use std::{sync::Arc, thread};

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
    let (mut brake, mut held) = (Brake::default(), Vec::<Process>::new());
    while node.is_away() {
        let reading = gauge.read();
        if let Some(reading) = reading.filter(|it| brake.is_needed(*it)) {
            // Listed anew, since a node that is stopping withdraws the route of a guest that it is about to save.
            let mut vmms = Vec::from_iter(dir.guests().flatten().flatten());
            let mut holds = brake.holds(reading, &Vec::from_iter(&vmms)).into_iter();
            vmms.retain(|_| holds.next() == Some(true));
            held.retain(|it| vmms.iter().all(|vmm| vmm.identity != it.identity));
            held.iter().for_each(|it| it.set_frozen(false));
            // One that is held is told again, since a node that is starting lets all go.
            vmms.iter().for_each(|it| it.set_frozen(true));
            held = vmms;
        }
        thread::sleep(reading.unwrap_or_default().next_look());
    }
    held.iter().for_each(|it| it.set_frozen(false));
}
