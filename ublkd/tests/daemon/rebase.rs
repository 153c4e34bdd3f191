//! Compacting the chain of a device that is in use.

use std::fs;
use std::path::PathBuf;
use std::slice;

use aenv_overlaybd::{Stack, merge};
use aenv_ublkd::Role;

use crate::host::{Host, fill, page, wait_until};
use crate::recovery::kill_under_load;

/// Puts one layer for all of `run` at its last path, as the node does.
fn merge_in_place(run: &[PathBuf]) {
    merge(Stack::open(run).unwrap().layers(), run.last().unwrap()).unwrap();
}

fn holds_removed_files(host: &Host) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", host.pid("server"))).unwrap().flatten();
    let mut targets = descriptors.filter_map(|it| fs::read_link(it.path()).ok());
    targets.any(|it| it.starts_with(host.path("")) && it.to_string_lossy().ends_with("(deleted)"))
}

#[test]
fn a_rebase_keeps_what_was_sealed_above_and_closes_what_it_replaced() {
    let host = Host::start();
    let mut chain = vec![host.layer("base", &[(0, 1), (1, 1)]), host.layer("image", &[(1, 2)])];
    let disk = host.open(&host.spec("disk", Role::Disk, &chain));
    let memory = host.open(&host.spec("memory", Role::Memory, &chain));
    for byte in 3..6 {
        fill(&disk, usize::from(byte) - 1, byte);
        chain.push(host.path(&format!("sealed-{byte}")));
        host.seal("disk", chain.last().unwrap()).unwrap();
    }
    fill(&disk, 5, 6);
    let stranger = host.layer("stranger", &[]);
    assert!(host.rebase("disk", &[stranger]).unwrap_err().to_string().contains("not one of its layers"));
    assert!(host.rebase("disk", &[]).is_err() && host.rebase("absent", &chain).is_err());
    assert!(host.rebase("disk", &[host.path("absent"), chain[3].clone()]).is_err());

    merge_in_place(&chain[..4]);
    merge_in_place(&chain[..2]);
    for _ in 0..2 {
        host.rebase("disk", &chain[3..4]).unwrap();
        host.rebase("memory", &chain[1..2]).unwrap();
    }
    [0, 2].into_iter().for_each(|index| fs::remove_file(&chain[index]).unwrap());
    wait_until(|| !holds_removed_files(&host));
    for _ in 0..2 {
        assert_eq!([0, 1, 2, 3, 4, 5].map(|index| page(&disk, index)), [1, 2, 3, 4, 5, 6]);
        host.seal("disk", &chain[3]).expect("repeating a seal still does nothing");
        host.kill("server");
    }
    assert_eq!([0, 1].map(|index| page(&memory, index)), [1, 2]);
}

#[test]
fn a_sealed_layer_that_another_file_replaced_is_still_found_by_a_new_server() {
    let host = Host::start();
    let (disk, layer) = (host.open(&host.spec("disk", Role::Disk, &[])), host.path("layer"));
    fill(&disk, 0, 7);
    host.seal("disk", &layer).unwrap();
    merge_in_place(slice::from_ref(&layer));
    host.kill("server");
    assert_eq!(page(&disk, 0), 7);
}

#[test]
fn seals_and_rebases_lose_nothing_across_kills() {
    let host = Host::start();
    let disk = host.open(&host.spec("disk", Role::Disk, &[host.layer("base", &[(1000, 9)])]));
    let mut chain = vec![host.path("base")];
    let compact = |step: usize| {
        fill(&disk, step % 1000, 1);
        chain.push(host.path(&format!("layer-{step}")));
        host.seal("disk", chain.last().unwrap()).unwrap();
        // In turn with and without the layer that was sealed last.
        let top = chain.len() - 1 - step % 2;
        merge_in_place(&chain[..=top]);
        host.rebase("disk", &chain[top..=top]).unwrap();
        chain.drain(..top).for_each(|path| fs::remove_file(path).unwrap());
        assert!((0..=step.min(999)).all(|index| page(&disk, index) == 1));
    };
    kill_under_load(&host, 20, vec![Box::new(compact), Box::new(|_| assert_eq!(page(&disk, 1000), 9))]);
}

#[test]
#[ignore = "seals one disk 1,000 times"]
fn a_disk_that_was_sealed_a_thousand_times_is_forked_and_recovered() {
    let host = Host::start();
    let disk = host.open(&host.spec("disk", Role::Disk, &[]));
    let chain: Vec<_> = (0..1000).map(|step| host.path(&format!("layer-{step}"))).collect();
    for (step, layer) in chain.iter().enumerate() {
        fill(&disk, step, 1);
        host.seal("disk", layer).unwrap();
    }
    let fork = host.open(&host.spec("fork", Role::Disk, &chain));
    host.kill("server");
    assert!((0..1000).all(|index| page(&disk, index) == 1 && page(&fork, index) == 1));
}
