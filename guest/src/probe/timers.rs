//! Reading the kernel's lists of timers and sockets. Times are in milliseconds from now, and `u64::MAX` is never.

use aenv_protocol::agent::{CONTROL_PORT, ENVD_PORT};
use anyhow::{Context, Result};

/// The beginnings of the names of the timers by which the kernel keeps house. No program waits for one.
const HOUSEKEEPING: [&str; 7] =
    ["tick_", "watchdog_timer_fn", "dl_task_timer", "inactive_task_timer", "sched_", "sync_timer_", "hrtick"];
const MILLIS_PER_TICK: u64 = 10;
const KEEPALIVE: &str = "02";
const TIME_WAIT: &str = "03";

/// From `/proc/timer_list`, which has every sleep, alarm and timeout but for those of sockets.
pub(super) fn next_of_programs(list: &str) -> Result<u64> {
    let (mut next, mut lines) = (u64::MAX, list.lines());
    while let Some(line) = lines.next() {
        let Some(name) = line.strip_prefix(" #").and_then(|it| it.split(", ").nth(1)) else { continue };
        let nanos =
            lines.next().and_then(|it| it.split_once("[in ")?.1.split(' ').next()?.parse::<i64>().ok());
        let nanos = nanos.with_context(|| format!("the timer {name} has no time"))?;
        if !HOUSEKEEPING.iter().any(|it| name.starts_with(it)) {
            next = next.min(u64::try_from(nanos).unwrap_or(0) / 1_000_000);
        }
    }
    Ok(next)
}

/// From `/proc/net/tcp`: when a segment is to be sent again, or a peer asked whether it is still there.
pub(super) fn next_of_connections(table: &str) -> Result<u64> {
    let due = |row: &str| {
        let (kind, ticks) = row.split_whitespace().nth(5)?.split_once(':')?;
        // The agent asks only to find connections that the host has dropped, which can wait.
        let is_idle = kind == "00" || kind == TIME_WAIT || (kind == KEEPALIVE && is_agents(row));
        Some(if is_idle { u64::MAX } else { u64::from_str_radix(ticks, 16).ok()? * MILLIS_PER_TICK })
    };
    let mut rows = table.lines().skip(1);
    rows.try_fold(u64::MAX, |next, row| Ok(next.min(due(row).context("a connection has no timer")?)))
}

/// From `/proc/net/udp` and its like: whether a socket could hear from outside the guest.
pub(super) fn expects_datagrams(table: &str) -> bool {
    // Addresses are in words of the processor's byte order.
    let is_loopback = |address: &str| match address.len() {
        8 => address.ends_with("7F"),
        _ => address == "00000000000000000000000001000000",
    };
    table.lines().skip(1).any(|row| !is_agents(row) && !local(row).is_some_and(|(it, _)| is_loopback(it)))
}

fn local(row: &str) -> Option<(&str, u16)> {
    let (address, port) = row.split_whitespace().nth(1)?.split_once(':')?;
    Some((address, u16::from_str_radix(port, 16).ok()?))
}

fn is_agents(row: &str) -> bool {
    matches!(local(row), Some((_, ENVD_PORT | CONTROL_PORT)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timer(name: &str, nanos: i64) -> String {
        format!(
            " #0: <00000000a1b2c3d4>, {name}, S:01\n # expires at 9-9 nsecs [in {nanos} to {nanos} nsecs]\n"
        )
    }

    fn table(rows: &[(&str, &str)]) -> String {
        let row = |(local, timer): &(&str, &str)| format!("\n 0: {local} 1600FEA9:C001 01 0:0 {timer} 0 0");
        "sl local_address".to_owned() + &rows.iter().map(row).collect::<String>()
    }

    #[test]
    fn next_timer_is_the_first_that_is_not_the_kernels_own_and_an_unknown_one_counts() {
        let list = |timers: &[(&str, i64)]| {
            next_of_programs(&timers.iter().map(|(name, at)| timer(name, *at)).collect::<String>()).unwrap()
        };
        assert_eq!(list(&[("tick_nohz_handler", 5), ("watchdog_timer_fn", 9)]), u64::MAX);
        assert_eq!(list(&[("hrtimer_wakeup", 60_000_000_000), ("new_fn", 7_000_000)]), 7);
        assert_eq!(list(&[("timerfd_tmrproc", -4)]), 0);
        assert!(next_of_programs(" #0: <0>, it_real_fn, S:01\n").is_err());
    }

    #[test]
    fn connection_has_a_timer_if_it_must_send_again_or_a_program_keeps_it_alive() {
        let next = |local, timer| next_of_connections(&table(&[(local, timer)])).unwrap();
        let (agents, programs) = ("1500FEA9:C33F", "1500FEA9:1F90");
        assert_eq!([next(agents, "01:00000014"), next(programs, "02:00000064")], [200, 1000]);
        assert_eq!([next(agents, "02:00000064"), next(programs, "03:00000064")], [u64::MAX; 2]);
    }

    #[test]
    fn only_a_programs_socket_beyond_loopback_expects_datagrams() {
        let expects = |local| expects_datagrams(&table(&[(local, "00:0")]));
        assert!(!expects("3500007F:0035") && !expects("1500FEA9:C33E"));
        assert!(!expects("00000000000000000000000001000000:0035"));
        assert!(expects("00000000:9C40") && expects("00000000000000000000000000000000:9C40"));
    }
}
