//! Finding nodes, and keeping the fleet up with them.
