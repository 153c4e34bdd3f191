//! What the fuzzer may do next.

use arbitrary::Arbitrary;

/// An index into the things of one kind that have ever existed, from the newest back.
pub type Pick = u8;
/// One of a few names, with one of a few tags.
pub type Name = u8;
/// A key, and which request it is used for.
pub type Key = Option<(u8, bool)>;

#[derive(Arbitrary, Debug)]
pub enum Step {
    /// Its owner is a client, the built-in template or a build.
    Create {
        from: Option<Pick>,
        kill_on_timeout: bool,
        owner: Option<Option<Pick>>,
        expires_to_disk: bool,
        two_disks: bool,
        ttl: u32,
        key: Key,
    },
    Pause(Pick, bool),
    Connect(Pick, u32, bool),
    Resume(Pick, u32, bool),
    Refresh(Pick, u32),
    SetTimeout(Pick, u32),
    Snapshot {
        of: Pick,
        name: Option<Name>,
        disk_only: bool,
        key: Key,
    },
    Fork {
        of: Pick,
        count: u8,
        allow_paused: bool,
        away: u8,
        key: Key,
    },
    Rewind(Pick, Pick),
    Kill(Pick),
    DeleteSnapshots(Pick, Pick),
    /// Milliseconds, either way: clocks step back.
    Wait(i32),
    /// Fires every timer that is due.
    Tick,
    /// An executor's report, about the sandbox's present VM and operation or about others.
    Report {
        sandbox: Pick,
        stale: Option<Pick>,
        report: Report,
    },
    SetEgress(Pick, bool),
    SetRetention(Pick, Option<u16>),
    /// Merges a run from one of the sandbox's stretches. With `deepen`, it is first given layers that
    /// nothing else holds, with or without memory, so that the merge can make garbage.
    Compact {
        deepen: Option<bool>,
        of: Pick,
        stretch: Pick,
        skip: u8,
        len: u8,
    },
    /// Offers a sandbox a merge that was made earlier, for it or for another.
    Share {
        to: Pick,
        merge: Pick,
    },
    Unpin {
        sandbox: Pick,
        stale: Option<Pick>,
        second_disk: bool,
    },
    Tag(Pick, Name, Option<Name>),
    /// Another node's snapshot, perhaps with an ID or a layer that has been seen here.
    Adopt {
        id: Option<Pick>,
        layer: Option<Pick>,
        name: Option<Name>,
        memory: bool,
    },
    RequestBuild(Name, Option<Name>),
    /// With an identity, which shares or does not.
    StartBuild(Pick, Option<bool>),
    SetPublic(Name, bool),
    DeleteTemplate(Name),
    SetDraining(bool),
    Stop,
    /// Replays from a checkpoint, and forgets all that is not journalled.
    Restart,
    /// To one of two other nodes.
    Move {
        sandbox: Pick,
        to: bool,
        new_url: bool,
    },
    /// One of the releases ever made comes back, perhaps again, and perhaps on layers that are here.
    Return {
        departure: Pick,
        share: bool,
    },
    /// Reports on steps that are not a sandbox's: all that are owed, a few times over.
    Perform {
        rounds: u8,
        failing: Option<Pick>,
    },
    /// Reports again on such a step, however long ago it was owed.
    Repeat(Pick, bool),
}

#[derive(Arbitrary, Debug)]
pub enum Report {
    Launched,
    LaunchFailed,
    Captured,
    CaptureFailed { sealed: bool },
    Released,
    Lost { platform_fault: bool },
}
