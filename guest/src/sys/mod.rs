//! The system calls that no safe library offers. All of the agent's `unsafe` is below here.

pub(crate) mod ext4;
pub(crate) mod interface;
pub(crate) mod namespace;
pub(crate) mod poll;
pub(crate) mod random;
pub(crate) mod spawn;
