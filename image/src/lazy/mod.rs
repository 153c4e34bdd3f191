//! Layers that are read on demand, through a bounded cache.
