//! The `aenv-guest` binary.

fn main() {}
