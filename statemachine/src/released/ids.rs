//! The values of versions 1 to 3 whose JSON is one string or number.

use std::fmt;

use rkyv::{Archive, Deserialize};
use serde::{Serialize, Serializer};

macro_rules! ids {
    ($($name:ident)*) => {$(
        #[derive(Archive, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
        pub(crate) struct $name(pub(crate) [u8; 16]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:032x}", u128::from_be_bytes(self.0))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }
    )*};
}

ids!(SandboxId OpId SnapshotId VmId BuildId);

#[derive(Archive, Deserialize, Serialize, Clone, Copy, Debug)]
pub(crate) struct Timestamp(pub(crate) u64);

#[derive(Archive, Deserialize, Serialize, Clone, Copy, Debug, PartialEq)]
pub(crate) struct Seconds(pub(crate) u32);

#[derive(Archive, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub(crate) enum Part {
    Disk(u8),
    Memory,
    VmState,
}

#[derive(Archive, Deserialize, Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[rkyv(derive(PartialEq, Eq, PartialOrd, Ord))]
pub(crate) struct LayerId {
    pub(crate) op: OpId,
    pub(crate) part: Part,
}

impl Serialize for LayerId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.part {
            Part::Disk(index) => serializer.collect_str(&format_args!("{}.disk{index}", self.op)),
            Part::Memory => serializer.collect_str(&format_args!("{}.memory", self.op)),
            Part::VmState => serializer.collect_str(&format_args!("{}.vmstate", self.op)),
        }
    }
}

#[derive(Archive, Deserialize, Clone, Debug)]
pub(crate) struct SnapshotName {
    pub(crate) name: String,
    pub(crate) tag: String,
}

impl Serialize for SnapshotName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}:{}", self.name, self.tag))
    }
}

#[derive(Archive, Deserialize, Clone)]
pub(crate) struct Sealed(pub(crate) Vec<u8>);

impl fmt::Debug for Sealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[sealed]")
    }
}

impl Serialize for Sealed {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str("[sealed]")
    }
}
