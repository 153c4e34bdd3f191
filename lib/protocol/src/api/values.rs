//! The numbers, texts and lists that several requests share, with their limits.

use std::{collections::BTreeMap, ops::RangeInclusive};

use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeOwned, Error, IntoDeserializer},
};

pub const CPU_RANGE: RangeInclusive<u32> = 1..=32;
pub const LARGEST_PAGE: u32 = 100;

pub type Labels = BTreeMap<String, String>;
/// The rows in a page.
pub type Limit = Int<1, LARGEST_PAGE>;
/// Seconds, from an hour to a hundred years.
pub type Retention = Int<3600, { 36_525 * 24 * 3600 }>;

/// A number whose range is both stated in the document and enforced when it is read.
#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
#[schemars(inline, description = "")]
pub struct Int<const MIN: u32, const MAX: u32>(#[schemars(range(min = MIN, max = MAX))] pub u32);

impl<const MIN: u32, const MAX: u32> Int<MIN, MAX> {
    pub fn or_most(given: Option<Self>) -> usize {
        given.map_or(MAX, |it| it.0) as usize
    }
}

impl<'de, const MIN: u32, const MAX: u32> Deserialize<'de> for Int<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let number = u32::try_from(i64::deserialize(from)?).ok().filter(|it| (MIN..=MAX).contains(it));
        number.map(Self).ok_or_else(|| Error::custom(format!("must be from {MIN} to {MAX}")))
    }
}

/// A parameter's values, with commas between them.
#[derive(Clone, Default, JsonSchema)]
#[schemars(inline, description = "")]
pub struct Commas<T>(pub Vec<T>);

impl<T: Serialize> Serialize for Commas<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&Vec::from_iter(self.0.iter().map(word)).join(","))
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Commas<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let list = String::deserialize(from)?.to_ascii_lowercase();
        list.split(',').map(|it| T::deserialize(it.into_deserializer())).collect::<Result<_, _>>().map(Self)
    }
}

/// How the API spells a variant of an enum.
pub fn word(variant: &impl Serialize) -> String {
    serde_json::to_value(variant).unwrap_or_default().as_str().unwrap_or_default().into()
}

// The node checks these, since most of their limits depend on it.
bodies! {
    /// Seconds to live.
    #[derive(Copy)]
    pub struct Timeout(#[schemars(range(min = 1))] pub i64);
    /// Seconds to live.
    #[derive(Copy)]
    pub struct Extension(#[schemars(range(min = 0))] pub i64);
    /// Up to the host's memory.
    #[derive(Copy)]
    pub struct MemoryMB(#[schemars(range(min = 128))] pub i64);
    #[derive(Copy)]
    pub struct CpuCount(#[schemars(range(min = *CPU_RANGE.start(), max = *CPU_RANGE.end()))] pub i64);
}

/// The forms of texts, as the document gives them. Whatever uses a text checks it.
#[allow(dead_code, reason = "only their schemas are used")]
pub(crate) mod form {
    bodies! {
        pub(crate) struct SandboxId(#[schemars(pattern("^[0-9a-f]{32}$"), length(max = 32))] String);
        #[schemars(extend("format" = "uuid"))]
        pub(crate) struct Uuid(String);
        /// A template or snapshot: its ID, or `[aenv/]name[:tag]`.
        #[schemars(extend("pattern" = "^(aenv/)?[A-Za-z0-9_.-]{1,128}(:[A-Za-z0-9_.-]{1,128})?$"))]
        pub(crate) struct Reference(#[schemars(length(max = 262))] String);
        pub(crate) struct Tag(#[schemars(pattern("^[A-Za-z0-9_.-]+$"), length(max = 128))] String);
        /// `[host[:port]/]path[:tag][@digest]`, with up to 255 bytes before the tag, or the name that an import gave.
        pub(crate) struct Image(#[schemars(length(min = 1, max = 1024))] String);
        /// An image whose name begins with its registry.
        pub(crate) struct FullImage(#[schemars(pattern("^([^/]*[.:][^/]*|localhost)/"), length(max = 1024))] String);
        #[serde(untagged)]
        pub(crate) enum TemplateOrImage { Template(Reference), Image(FullImage) }
        pub(crate) struct FilesHash(#[schemars(pattern("^[A-Za-z0-9_-]+$"), length(max = 128))] String);
        /// Has no NUL.
        pub(crate) struct Argument(#[schemars(length(max = 131_071))] String);
        pub(crate) struct Arguments(#[schemars(length(max = crate::api::MOST_ARGUMENTS))] Vec<Argument>);
        pub(crate) struct StageIndex(#[schemars(range(max = crate::api::MOST_STAGES - 1))] u8);
        #[schemars(extend("format" = "ipv4"))]
        pub(crate) struct Ipv4(String);
    }
}
