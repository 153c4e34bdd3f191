//! The real daemon, through its client and its mount. These tests need root and `/dev/fuse`.

mod devices;
mod full_disk;
mod host;
mod rebase;
mod recovery;
mod remote;
mod sys;
mod ublk;
mod write_back;
