//! Which node gets new work, and which has a sandbox.
