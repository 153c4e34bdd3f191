//! Turns the layers of an OCI image into overlaybd layers of one ext4 filesystem.
