//! From the name of an image to its layers.
