//! The `aenv` binary.

fn main() {}
