//! From the name of an image to its layers.

pub use crate::registry::Login;
