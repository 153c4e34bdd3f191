//! The settings of a gateway and of a scheduler.

pub(crate) mod discovery;

pub(crate) use discovery::Discovery;
