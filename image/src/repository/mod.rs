//! The snapshot repository.
