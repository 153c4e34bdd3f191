//! The agent's side of [`aenv_protocol::probe`].
//!
//! It has a thread of its own, so that the server's threads are looked at as any program's are.

mod clock;
mod idle;
mod timers;

use std::net::{SocketAddrV4, UdpSocket};
use std::{fs, io, thread};

use aenv_protocol::agent::HOST_ADDRESS;
use aenv_protocol::probe::{Activity, Answer, LONGEST, Question};

pub(crate) use self::clock::rearm_timers;

/// Below this, the cache is not worth reading again.
const LEAST_TRIM_KIB: u64 = 32 << 10;

pub(crate) fn serve(address: SocketAddrV4) -> io::Result<()> {
    let (socket, vmcoreinfo, mut inactive_kib) = (UdpSocket::bind(address)?, vmcoreinfo(), 0);
    let answer = move || -> io::Result<()> {
        let mut datagram = [0; LONGEST];
        let (length, peer) = socket.recv_from(&mut datagram)?;
        if peer.ip() != HOST_ADDRESS {
            return Ok(());
        }
        let Question { idle, trim } = serde_json::from_slice(&datagram[..length])?;
        let look = || idle::look().map_or_else(|why| Activity::Busy(why.to_string()), Activity::Idle);
        socket.send_to(&serde_json::to_vec(&Answer { vmcoreinfo, activity: idle.then(look) })?, peer)?;
        if trim { trim_cache(&mut inactive_kib) } else { Ok(()) }
    };
    let thread = thread::Builder::new().name("aenv-probe".into());
    // The node takes silence for a guest that is busy.
    thread.spawn(move || std::iter::repeat_with(answer).for_each(drop)).map(drop)
}

fn vmcoreinfo() -> Option<u64> {
    let text = fs::read_to_string("/sys/kernel/vmcoreinfo").ok()?;
    u64::from_str_radix(text.split(' ').next()?.trim_start_matches("0x"), 16).ok()
}

/// Has the kernel drop its oldest pages of files, as many as were inactive the last time too.
fn trim_cache(inactive_before: &mut u64) -> io::Result<()> {
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let inactive = meminfo.lines().find_map(|line| line.strip_prefix("Inactive(file):"));
    let inactive: u64 = inactive.and_then(|it| it.trim_end_matches("kB").trim().parse().ok()).unwrap_or(0);
    let cold = inactive.min(std::mem::replace(inactive_before, inactive));
    if cold < LEAST_TRIM_KIB {
        return Ok(());
    }
    *inactive_before -= cold;
    fs::write("/sys/fs/cgroup/memory.reclaim", format!("{cold}K swappiness=0"))
}
