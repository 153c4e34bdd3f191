//! Giving a restored guest anonymous memory where its snapshot has only zeros.
//!
//! On the memory device, a first touch there is a round trip to the block daemon, a page of zeros in the page cache,
//! and a copy of that. Firecracker does the same to the blocks that a guest gives back, so its own filter allows it.

use std::{cmp::Reverse, fs::File, io, path::Path};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

use crate::{
    inject::Tracee,
    mapping::{Mapping, Run, length},
    tracking,
};

const MOST_HOLES: usize = 32;
/// The call cannot say `MAP_NORESERVE`, and the kernel refuses one for more than the host has.
const LARGEST_CALL: usize = 1 << 30;

/// For a VMM whose guest has not run yet, whose main thread serves its devices, and whose launch is not journalled.
///
/// Some of each region stays the file's, by which it is found again: a kernel keeps data at the top of its memory.
/// After an error the guest must not run.
pub(crate) fn replace(pid: i32, file: &Path, bytes: u64) -> io::Result<()> {
    let mut holes = holes(&File::open(file)?, bytes)?;
    holes.sort_unstable_by_key(|it| Reverse(length(it)));
    holes.truncate(MOST_HOLES);
    let mapping = Mapping::find(pid, file, bytes)?;
    let pagemap = mapping.pagemap()?;
    let cut = |hole: Run| {
        hole.clone().step_by(LARGEST_CALL).map(move |it| it..hole.end.min(it + LARGEST_CALL as u64))
    };
    let pieces = holes.into_iter().flat_map(cut).flat_map(|it| mapping.pieces(it));
    // A host that forbids this has slower guests, and that is all.
    let Ok(vmm) = Tracee::stop(pid) else { return Ok(()) };
    // A packet may have come already, and be in one of them.
    for piece in pieces.filter(|it| tracking::is_unwritten(&pagemap, it)) {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_FIXED | libc::MAP_ANONYMOUS | libc::MAP_PRIVATE;
        let [access, flags, no_file] = [access, flags, -1].map(|it| i64::from(it).cast_unsigned());
        vmm.call(libc::SYS_mmap, [piece.address, length(&piece.run) as u64, access, flags, no_file, 0])?;
    }
    Ok(())
}

fn holes(file: &File, bytes: u64) -> io::Result<Vec<Run>> {
    let next = |place| seek(file, place).or_else(|it| if it == Errno::NXIO { Ok(bytes) } else { Err(it) });
    let (mut holes, mut start) = (Vec::new(), next(SeekFrom::Hole(0))?);
    while start < bytes {
        let end = next(SeekFrom::Data(start))?;
        holes.push(start..end);
        start = next(SeekFrom::Hole(end.max(start + 1)))?;
    }
    Ok(holes)
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        os::unix::fs::FileExt,
        process::{Command, Stdio},
    };

    use super::*;
    use crate::mapping::Region;

    const MIB: u64 = 1 << 20;

    #[test]
    fn holes_become_anonymous_unless_they_were_written_and_every_byte_reads_the_same() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(32 * MIB).unwrap();
        for (at, byte) in [(8, 1), (16, 2)] {
            file.as_file().write_all_at(&vec![byte; 2 << 20], at * MIB).unwrap();
        }
        let script = "import mmap, sys; file = open(sys.argv[1], 'rb')
memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE); memory[12 << 20] = 3
print(flush=True); input(); print(*memory[::4 << 20])";
        let mut vmm = Command::new("python3");
        let vmm = vmm.args(["-c", script]).arg(file.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut vmm = vmm.spawn().unwrap();
        let (pid, mut said) = (vmm.id().cast_signed(), BufReader::new(vmm.stdout.take().unwrap()).lines());
        said.next();
        assert!(crate::mapping::is_readable(pid) && !crate::mapping::is_readable(i32::MAX));
        replace(pid, file.path(), 32 * MIB).unwrap();
        let of_the_file = crate::mapping::parts(pid, file.path()).unwrap();
        let of_the_file = Vec::from_iter(of_the_file.iter().map(|it| (it.run.start / MIB, it.run.end / MIB)));
        vmm.stdin.take().unwrap().write_all(b"\n").unwrap();
        assert_eq!(said.next().unwrap().unwrap(), "0 0 1 3 2 0 0 0");
        assert!(vmm.wait().unwrap().success());
        // Before Linux 6.7, nothing is known to be unwritten.
        let (own, nothing) = (File::open("/proc/self/pagemap").unwrap(), Region { run: 0..4096, address: 0 });
        assert_eq!(of_the_file, [if tracking::is_unwritten(&own, &nothing) { (8, 18) } else { (0, 32) }]);
    }
}
