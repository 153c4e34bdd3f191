//! Writers that each append in a loop for one turn. Every function gives their records a second.

use std::{
    sync::{Barrier, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tokio::{runtime::Runtime, sync::oneshot};

use super::stores::Store;

fn until(end: Instant, mut append: impl FnMut() -> Result<()>) -> Result<u32> {
    let mut count = 0;
    while count == 0 || Instant::now() < end {
        append()?;
        count += 1;
    }
    Ok(count)
}

fn rate(counts: impl IntoIterator<Item = Result<u32>>, began: Instant, ended: Instant) -> Result<f64> {
    Ok(f64::from(counts.into_iter().sum::<Result<u32>>()?) / (ended - began).as_secs_f64())
}

pub(super) fn alone(turn: Duration, append: impl FnMut() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    rate([until(began + turn, append)], began, Instant::now())
}

/// The clock leaves out the starting and ending of the threads.
pub(super) fn in_threads<A>(writers: usize, turn: Duration, writer: impl Fn(usize) -> A) -> Result<f64>
where
    A: FnMut() -> Result<()> + Send,
{
    let (barrier, began, ended) = (&Barrier::new(writers), &OnceLock::new(), &OnceLock::new());
    let counts: Vec<_> = thread::scope(|scope| {
        let spawn = |append| {
            scope.spawn(move || {
                barrier.wait();
                let count = until(*began.get_or_init(Instant::now) + turn, append);
                barrier.wait();
                ended.get_or_init(Instant::now);
                count
            })
        };
        let threads: Vec<_> = (0..writers).map(writer).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().ok().context("a writer panicked")?).collect()
    });
    rate(counts, *began.wait(), *ended.wait())
}

/// As the node's handlers are.
pub(super) fn in_tasks<A, F>(
    runtime: &Runtime,
    writers: usize,
    turn: Duration,
    writer: impl Fn(usize) -> A,
) -> Result<f64>
where
    A: Fn() -> F + Send + 'static,
    F: Future<Output = Result<()>> + Send,
{
    let (appends, began) = ((0..writers).map(writer).collect::<Vec<_>>(), Instant::now());
    let tasks = appends.into_iter().map(|append| {
        runtime.spawn(async move {
            let mut count = 0;
            while count == 0 || began.elapsed() < turn {
                append().await?;
                count += 1;
            }
            Ok(count)
        })
    });
    rate(runtime.block_on(try_join_all(tasks))?, began, Instant::now())
}

/// A group commit in front of a store: what arrives during one commit makes up the next.
pub(super) struct Grouped(mpsc::Sender<(Vec<u8>, oneshot::Sender<()>)>);

impl Grouped {
    pub(super) fn new(mut store: impl Store) -> Self {
        let (sender, arrivals) = mpsc::channel::<(Vec<u8>, oneshot::Sender<()>)>();
        thread::spawn(move || {
            while let Ok(first) = arrivals.recv() {
                let (records, writers): (Vec<_>, Vec<_>) =
                    [first].into_iter().chain(arrivals.try_iter()).unzip();
                match store.append(&records) {
                    Ok(()) => writers.into_iter().for_each(|writer| _ = writer.send(())),
                    Err(error) => eprintln!("{error:#}"),
                }
            }
        });
        Self(sender)
    }

    pub(super) fn append(&self, record: Vec<u8>) -> impl Future<Output = Result<()>> + use<> {
        let (writer, durable) = oneshot::channel();
        let _ = self.0.send((record, writer));
        async { durable.await.context("a commit failed") }
    }
}
