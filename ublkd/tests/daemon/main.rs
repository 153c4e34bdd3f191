//! The real daemon, through its client and its mount. These tests need root and `/dev/fuse`.

mod devices;
mod host;
mod recovery;
mod sys;
mod ublk;
