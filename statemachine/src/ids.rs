//! Identifiers and time. Both enter the reducer as fields of commands.

use std::str::FromStr;

#[derive(Debug, thiserror::Error)]
#[error("an ID is 32 lower-case hexadecimal digits")]
pub struct BadId;

macro_rules! id {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display, derive_more::Debug)]
        #[derive(serde_with::SerializeDisplay, serde_with::DeserializeFromStr)]
        #[display("{:032x}", u128::from_be_bytes(self.0))]
        #[debug("{self}")]
        pub struct $name(pub(crate) [u8; 16]);

        impl From<u128> for $name {
            fn from(value: u128) -> Self {
                Self(value.to_be_bytes())
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                let mut bytes = [0; 16];
                if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
                    return Err(BadId);
                }
                hex::decode_to_slice(text, &mut bytes).map_err(|_| BadId)?;
                Ok(Self(bytes))
            }
        }
    )*};
}

id! {
    /// A sandbox, for its whole life.
    SandboxId,
    /// One operation. Everything that the operation creates is named after it.
    OpId,
    /// A snapshot, or a template.
    SnapshotId,
    /// One run of a sandbox. Each resume has a new one, and each wake only a new VMM.
    VmId,
    BuildId,
    /// A fingerprint of what goes into the built-in template.
    RecipeId
}

impl OpId {
    /// The `n`th of a run of IDs, for a command that starts many operations from one random seed.
    pub(crate) fn nth(self, n: usize) -> Self {
        Self::from(u128::from_be_bytes(self.0).wrapping_add(n as u128))
    }

    pub(crate) fn vm(self) -> VmId {
        VmId(self.0)
    }

    pub fn build(self) -> BuildId {
        BuildId(self.0)
    }

    pub(crate) fn snapshot(self) -> SnapshotId {
        SnapshotId(self.0)
    }
}

impl SandboxId {
    pub(crate) fn first_vm(self) -> VmId {
        VmId(self.0)
    }

    /// The ID under which the last checkpoint is kept when the platform fails this sandbox.
    pub(crate) fn salvage(self) -> SnapshotId {
        SnapshotId(self.0)
    }
}

/// Milliseconds since the Unix epoch.
#[derive(
    serde::Serialize, serde::Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash,
)]
pub struct Timestamp(pub u64);

#[derive(serde::Serialize, serde::Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seconds(pub u32);

#[derive(serde::Serialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Millis(pub u64);

impl From<Seconds> for Millis {
    fn from(duration: Seconds) -> Self {
        Self(u64::from(duration.0) * 1000)
    }
}

impl From<Millis> for std::time::Duration {
    fn from(duration: Millis) -> Self {
        Self::from_millis(duration.0)
    }
}

impl Timestamp {
    /// A time that has always come.
    pub const AT_ONCE: Self = Self(0);
}

impl<D: Into<Millis>> std::ops::Add<D> for Timestamp {
    type Output = Self;

    fn add(self, duration: D) -> Self {
        Self(self.0.saturating_add(duration.into().0))
    }
}
