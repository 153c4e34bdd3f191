//! The settings of a gateway and of a scheduler.
