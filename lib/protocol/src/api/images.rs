//! Pulling, importing and pushing images.

use super::*;

pub const LONGEST_ARCHIVE_TAG: usize = 512;

requests! {
    pub struct ImageName {
        #[schemars(with = "form::Image")]
        pub image: String,
    }
}

queries! {
    pub struct ArchiveTag {
        /// Which of the archive's images.
        #[schemars(length(max = LONGEST_ARCHIVE_TAG))]
        pub tag: Option<String>,
    }
}

bodies! {
    /// One line of the reply: `layers` five times a second, and last `image` or `error`.
    pub enum ProgressLine { Layers(Vec<Layer>), Image(String), Error(ApiError) }

    pub struct Layer {
        pub digest: String,
        #[schemars(extend("enum" = ["waiting", "downloading", "converting", "cached", "remote", "uploading", "done"]))]
        pub stage: String,
        pub done: u64,
        pub total: u64,
    }
}
