//! Access patterns, and timing one on two targets in turn.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use aenv_bench_row::{Row, is_quick};
use aenv_overlaybd::Disk;
use anyhow::{Result, ensure};

use crate::image::{Image, PAGE, has_stamp, stamp};

/// A case takes samples for this long, and at least `FEWEST_SAMPLES`.
const CASE_TIME: Duration = Duration::from_secs(2);
const FEWEST_SAMPLES: usize = 11;

pub(crate) trait Target: Sync {
    fn read(&self, buf: &mut [u8], offset: usize) -> Result<()>;
    fn write(&self, data: &[u8], offset: usize) -> Result<()>;
}

impl Target for File {
    fn read(&self, buf: &mut [u8], offset: usize) -> Result<()> {
        Ok(self.read_exact_at(buf, offset as u64)?)
    }

    fn write(&self, data: &[u8], offset: usize) -> Result<()> {
        Ok(self.write_all_at(data, offset as u64)?)
    }
}

impl Target for Disk {
    fn read(&self, buf: &mut [u8], offset: usize) -> Result<()> {
        Ok(self.read_at(buf, offset as u64)?)
    }

    fn write(&self, data: &[u8], offset: usize) -> Result<()> {
        Ok(self.write_at(data, offset as u64)?)
    }
}

/// Requests of one length, from `depth` threads that each take the next when theirs is done.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub(crate) len: usize,
    pub(crate) depth: usize,
}

impl Load {
    pub(crate) fn all(depths: &[usize]) -> Vec<Self> {
        let at_depths = |len| depths.iter().map(move |&depth| Self { len, depth });
        [PAGE, 128 << 10, 1 << 20].into_iter().flat_map(at_depths).collect()
    }

    pub(crate) fn is_random(self) -> bool {
        self.len == PAGE
    }

    /// The offsets of one sample, which are all different: `pages` if they are random, and
    /// otherwise enough for `mib`, or for every thread to have one.
    pub(crate) fn offsets(self, image: &Image, pages: usize, mib: usize) -> Vec<usize> {
        let places = image.bytes.len() / self.len;
        if self.is_random() {
            let mut chosen = fastrand::choose_multiple(0..places, if is_quick() { 64 } else { pages });
            fastrand::shuffle(&mut chosen);
            return chosen.into_iter().map(|place| place * PAGE).collect();
        }
        let count = ((mib << 20) / self.len).max(self.depth).min(places);
        (fastrand::usize(0..=places - count)..).take(count).map(|place| place * self.len).collect()
    }

    /// Microseconds for each read. The clock covers a check of each read's first bytes, and some
    /// are checked in full afterwards.
    pub(crate) fn read(self, target: &dyn Target, offsets: &[usize], image: &Image) -> Result<f64> {
        let time = self.time(offsets, |buf, offset| {
            target.read(buf, offset)?;
            ensure!(has_stamp(buf, offset), "the read at {offset} gave other bytes");
            Ok(())
        })?;
        self.spot_check(target, offsets, |buf, offset| buf == &image.bytes[offset..][..buf.len()])?;
        Ok(time)
    }

    /// Microseconds for each write. With `again`, they replace data that is cached and on the disk.
    pub(crate) fn write(self, target: &dyn Target, offsets: &[usize], again: bool) -> Result<f64> {
        let write = |salt| {
            self.time(offsets, |buf, offset| {
                stamp(buf, offset + salt);
                target.write(buf, offset)
            })
        };
        if again {
            write(1)?;
            rustix::fs::sync();
        }
        let time = write(0)?;
        let is_right = |buf: &[u8], offset| has_stamp(buf, offset) && buf[8..] == vec![FILL; buf.len() - 8];
        self.spot_check(target, offsets, is_right)?;
        Ok(time)
    }

    fn spot_check(
        self,
        target: &dyn Target,
        offsets: &[usize],
        is_right: impl Fn(&[u8], usize) -> bool,
    ) -> Result<()> {
        let mut space = Vec::new();
        let buf = aligned(&mut space, self.len);
        for offset in fastrand::choose_multiple(offsets.iter().copied(), 2) {
            target.read(buf, offset)?;
            ensure!(is_right(buf, offset), "the bytes at {offset} are wrong");
        }
        Ok(())
    }

    fn time(self, offsets: &[usize], request: impl Fn(&mut [u8], usize) -> Result<()> + Sync) -> Result<f64> {
        let depth = self.depth.min(offsets.len());
        let (next, together) = (AtomicUsize::new(0), Barrier::new(depth));
        let work = || {
            let mut space = Vec::new();
            let buf = aligned(&mut space, self.len);
            together.wait();
            let (start, mut took_part, mut outcome) = (Instant::now(), false, Ok(()));
            while outcome.is_ok()
                && let Some(&offset) = offsets.get(next.fetch_add(1, Ordering::Relaxed))
            {
                outcome = request(buf, offset);
                took_part = true;
            }
            // A thread that came too late for any request does not count.
            let end = took_part.then(Instant::now);
            // Freeing the buffer would disturb the others.
            together.wait();
            outcome.map(|()| (start, end))
        };
        let spans = thread::scope(|scope| {
            let threads: Vec<_> = (0..depth).map(|_| scope.spawn(work)).collect();
            threads.into_iter().map(|it| it.join().expect("a request panicked")).collect::<Result<Vec<_>>>()
        })?;
        let (start, end) =
            (spans.iter().map(|span| span.0).min(), spans.iter().filter_map(|span| span.1).max());
        let (start, end) = start.zip(end).expect("a sample has a request");
        Ok(each(end - start, offsets.len()))
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.len >> 10 {
            4 => write!(f, "random_4k")?,
            1024 => write!(f, "sequential_1m")?,
            kib => write!(f, "sequential_{kib}k")?,
        }
        write!(f, "_depth_{}", self.depth)
    }
}

const FILL: u8 = 0x5a;

/// A buffer that direct I/O accepts, whose pages exist.
fn aligned(space: &mut Vec<u8>, len: usize) -> &mut [u8] {
    *space = vec![FILL; len + PAGE];
    let skip = space.as_ptr().align_offset(PAGE);
    &mut space[skip..][..len]
}

/// Microseconds for each of `count` requests.
pub(crate) fn each(time: Duration, count: usize) -> f64 {
    time.as_secs_f64() * 1e6 / count as f64
}

/// Prints the row for `sample`, which is given a round's `plan`, and whether to time ours or the
/// baseline. They take turns to go first, and a first round warms up.
pub(crate) fn compare<P>(
    name: &str,
    plan: impl Fn() -> P,
    mut sample: impl FnMut(&P, bool) -> Result<f64>,
) -> Result<()> {
    let (started, mut times) = (Instant::now(), [Vec::new(), Vec::new()]);
    for round in 0.. {
        let plan = plan();
        for side in [round % 2, 1 - round % 2] {
            times[side].push(sample(&plan, side == 0)?);
        }
        if is_quick() || (round >= FEWEST_SAMPLES && started.elapsed() > CASE_TIME) {
            break;
        }
    }
    let [ours, baseline] = times.each_ref().map(|times| &times[usize::from(!is_quick())..]);
    Row::of_samples(name, ours, baseline, "us").print();
    Ok(())
}
