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
    Create {
        from: Option<Pick>,
        kill_on_timeout: bool,
        built_in: bool,
        expires_to_disk: bool,
        two_disks: bool,
        ttl: u32,
        key: Key,
    },
    Pause(Pick),
    Connect(Pick, u32),
    Resume(Pick, u32),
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
        key: Key,
    },
    Rewind(Pick, Pick),
    Kill(Pick),
    DeleteSnapshots(Pick, Pick),
    /// Milliseconds, either way: clocks step back.
    Wait(i32),
    Tick {
        kill: bool,
    },
    /// An executor's report, about the sandbox's present VM and operation or about others.
    Report {
        sandbox: Pick,
        stale: Option<Pick>,
        report: Report,
    },
    PauseDisk(Pick),
    Boot(Pick, u32),
    SetEgress(Pick, bool),
    SetRetention(Pick, Option<u16>),
    /// Merges a run from one of the sandbox's stretches.
    Compact {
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
    BeginCommit(Pick),
    Committed(Pick, bool),
    Withdrawn(Pick),
    /// Another node's snapshot, perhaps with an ID or a layer that has been seen here.
    Adopt {
        id: Option<Pick>,
        layer: Option<Pick>,
        name: Option<Name>,
        memory: bool,
    },
    RequestBuild(Name, Option<Name>),
    StartBuild(Pick),
    FinishBuild(Pick, Pick),
    FailBuild(Pick),
    ForgetBuilds(Pick, Pick),
    /// Gives a sandbox layers that nothing else holds, so that a compaction can make garbage.
    Deepen(Pick, bool),
    Unlink,
    Checkpoint,
    Move(Pick, Move),
}

/// What can happen to a sandbox between nodes, of which the others are `true` and `false`.
#[derive(Arbitrary, Debug)]
pub enum Move {
    Save,
    Request {
        to: bool,
        new_url: bool,
    },
    Spread {
        to: bool,
        count: u8,
        key: Key,
    },
    Hold,
    Release,
    Abandon,
    Confirm {
        failed: bool,
    },
    Overdue,
    Clear,
    /// One of the releases ever made comes back, perhaps again, and perhaps on layers that are here.
    Return {
        share: bool,
    },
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
