//! The JSON in which values of the model go to other nodes and to the repository, for `#[serde(with)]`.
//!
//! Other releases read it, so it is declared apart from the model. A field that the model gains
//! fails to compile until it is listed here, to be sent or to stay behind.

use std::collections::BTreeMap;

use aenv_statemachine::*;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};

pub(crate) trait Portable {
    type Json: Serialize + DeserializeOwned;
    fn export(&self) -> Self::Json;
    fn import(json: Self::Json) -> Self;
}

pub(crate) fn serialize<S: Serializer>(value: &impl Portable, serializer: S) -> Result<S::Ok, S::Error> {
    value.export().serialize(serializer)
}

pub(crate) fn deserialize<'de, T: Portable, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::Json::deserialize(deserializer).map(T::import)
}

macro_rules! portable {
    ($([$($generics:tt)*] $type:ty => $json:ty: |$it:ident| $export:expr, $import:expr;)*) => {$(
        impl<$($generics)*> Portable for $type {
            type Json = $json;
            fn export(&self) -> $json { let $it = self; $export }
            fn import($it: $json) -> Self { $import }
        }
    )*};
}

macro_rules! plain {
    ($($type:ty),*) => { portable!($([] $type => Self: |it| it.clone(), it;)*); };
}

/// `null` names fields that only the JSON has, and `local` those that only the model has.
macro_rules! structs {
    ($($(#[$attr:meta])* $name:ident {
        $($field:ident: $type:ty $(where $usual:literal)?),* $(; null $($null:ident),*; local $($local:ident),*)?
    })*) => {$(const _: () = {
        #[derive(Serialize, Deserialize)]
        $(#[$attr])*
        pub(crate) struct Json {
            $($(#[serde(default, skip_serializing_if = $usual)])? $field: <$type as Portable>::Json,)*
            $($(#[serde(default)] $null: (),)*)?
        }
        portable!([] $name => Json: |it| Json { $($field: it.$field.export(),)* $($($null: (),)*)? },
            Self { $($field: Portable::import(it.$field),)* $($($local: Default::default(),)*)? };);
    };)*};
}

macro_rules! enums {
    ($($name:ident { $($variant:ident $(($item:ident: $type:ty))?),* })*) => {$(const _: () = {
        #[derive(Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub(crate) enum Json { $($variant $(($type))?),* }
        portable!([] $name => Json: |it| match *it { $(Self::$variant $(($item))? => Json::$variant $(($item))?),* },
            match it { $(Json::$variant $(($item))? => Self::$variant $(($item))?),* };);
    };)*};
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

portable! {
    [T: Portable] Option<T> => Option<T::Json>: |it| it.as_ref().map(T::export), it.map(T::import);
    [T: Portable] Vec<T> => Vec<T::Json>: |it| it.iter().map(T::export).collect(), it.into_iter().map(T::import).collect();
    [T: Portable] Box<T> => T::Json: |it| T::export(it), Self::new(T::import(it));
}

plain!(bool, u16, u32, u64, String, BTreeMap<String, String>);
plain!(SandboxId, SnapshotId, SnapshotName, Seconds, Timestamp);

enums! {
    OnTimeout { Pause, Kill }
    Afterwards { Rest, Resume, Start(ttl: Seconds) }
    FailureKind { DiskFull, Incompatible, Internal, Invalid, NoRoom, Unreachable, Ended }
}

structs! {
    Machine { vcpus: u32, memory_mib: u32 }
    VmmStamp { kind: String, version: String, cpu: String }
    Context { image: Option<String>, user: Option<String>, workdir: Option<String>, ports: Vec<String>,
        volumes: Vec<String>, labels: BTreeMap<String, String>, drives: Vec<Drive>, image_layers: Vec<u32> }
    Drive { id: String, image: String, mount_path: String, sub_path: Option<String>, read_only: bool }
    Failure { kind: FailureKind, message: String }
    Release { from: String, serial: u64, confirmed_below: u64 }
    Template { id: SnapshotId, name: Option<SnapshotName> }

    // Here a field that the reader does not know may be a rule that it would not enforce.
    #[serde(deny_unknown_fields)]
    Passport { sandbox: SandboxId, epoch: u64, template: Option<Template>, spec: Spec, created_at: Timestamp,
        deadline: Timestamp, paused_at: Option<Timestamp>, afterwards: Afterwards }
    #[serde(deny_unknown_fields)]
    Spec { metadata: BTreeMap<String, String>, on_timeout: OnTimeout, secure: bool, offline: bool,
        egress: Egress where "is_default", ingress: Ingress where "is_default",
        auto_resume: Option<Seconds> where "is_default", expires_to_disk: bool where "is_default",
        retention: Option<Seconds> where "is_default";
        null env, recipe; local env, context }
    #[serde(deny_unknown_fields)]
    NetworkPolicy { offline: bool, egress: Egress, ingress: Ingress }
    #[derive(Default, PartialEq)] #[serde(deny_unknown_fields)]
    Egress { allow: Vec<String>, deny: Vec<String>, dns_servers: Option<Vec<String>> }
    #[derive(Default, PartialEq)] #[serde(deny_unknown_fields)]
    Ingress { private: bool, mask_host: Option<String>, https_ports: Vec<u16>, hide_loopback: bool }
}
