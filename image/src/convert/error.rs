//! Why a layer could not be converted.

/// Why a layer could not be converted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConvertError {
    /// The archive is malformed or over a limit.
    #[error("the layer's archive is unusable: {0}")]
    Archive(String),
}

impl ConvertError {
    /// Whether the archive is at fault, so that trying again cannot help.
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Self::Archive(_))
    }
}
