//! Values taken apart into three columns, and the macros that declare how.
//!
//! rkyv lays a type out by its declaration, so a type that it stores can never change. It therefore
//! stores only [`Columns`]. A value appends its parts to those, and takes them back in the same order.

use std::collections::{BTreeMap, BTreeSet};

use rkyv::{Archive, Archived, Serialize, rancor};

use super::DecodeError;
use crate::released;

#[derive(Archive, Serialize)]
pub(super) struct Columns {
    words: Vec<u32>,
    bytes: Vec<u8>,
    text: String,
}

impl Columns {
    /// With room for most records.
    pub(super) fn new() -> Self {
        Self {
            words: Vec::with_capacity(32),
            bytes: Vec::with_capacity(128),
            text: String::with_capacity(64),
        }
    }
}

impl ArchivedColumns {
    pub(super) fn reader(&self) -> Reader<'_> {
        Reader { words: &self.words, bytes: &self.bytes, text: &self.text }
    }
}

/// What is left of each column.
pub(super) struct Reader<'a> {
    words: &'a [Archived<u32>],
    bytes: &'a [u8],
    text: &'a str,
}

impl<'a> From<&'a released::Columns> for Reader<'a> {
    fn from(released::Columns { words, bytes, text }: &'a released::Columns) -> Self {
        Self { words, bytes, text }
    }
}

impl<'a> Reader<'a> {
    pub(super) fn new(body: &'a [u8]) -> Result<Self, DecodeError> {
        Ok(rkyv::access::<ArchivedColumns, rancor::Error>(body)?.reader())
    }

    pub(super) fn finish(&self) -> Result<(), DecodeError> {
        (self.words.len() + self.bytes.len() + self.text.len() == 0).then_some(()).ok_or_else(misfit)
    }

    /// Which optional fields a value of type `name` has, all of which must be `known`.
    pub(super) fn tags(&mut self, name: &str, known: u32) -> Result<u32, DecodeError> {
        let tags = u32::read(self)?;
        match tags & !known {
            0 => Ok(tags),
            unknown => Err(DecodeError::Newer(format!("field {} of {name}", unknown.trailing_zeros()))),
        }
    }
}

#[cold]
fn misfit() -> DecodeError {
    DecodeError::Malformed("its values do not fit its type".into())
}

/// A type with a stored form.
pub(super) trait Field: Sized {
    fn write(&self, to: &mut Columns);
    fn read(from: &mut Reader) -> Result<Self, DecodeError>;
}

/// `impl[T] for Type: |value, to| write, |from| read;`
macro_rules! stored {
    ($(impl $([$($generics:tt)*])? for $type:ty: |$it:pat_param, $to:ident| $write:expr, |$from:ident| $read:expr;)*) => {$(
        impl<$($($generics)*)?> Field for $type {
            #[inline]
            fn write(&self, $to: &mut Columns) {
                let $it = self;
                $write;
            }

            #[inline]
            fn read($from: &mut Reader) -> Result<Self, DecodeError> {
                Ok($read)
            }
        }
    )*};
}

stored! {
    impl for u32: |it, to| to.words.push(*it), |from| from.words.split_off_first().ok_or_else(misfit)?.to_native();
    impl for u8: |it, to| to.bytes.push(*it), |from| *from.bytes.split_off_first().ok_or_else(misfit)?;
    impl[const N: usize] for [u8; N]: |it, to| to.bytes.extend_from_slice(it), |from| {
        *from.bytes.split_off(..N).and_then(<[u8]>::first_chunk).ok_or_else(misfit)?
    };
    impl for String: |it, to| { write_length(it.len(), to); to.text.push_str(it) }, |from| {
        let text;
        (text, from.text) = from.text.split_at_checked(u32::read(from)? as usize).ok_or_else(misfit)?;
        text.into()
    };
    impl for bool: |it, to| u8::from(*it).write(to), |from| u8::read(from)? != 0;
    impl for u16: |it, to| it.to_le_bytes().write(to), |from| Self::from_le_bytes(Field::read(from)?);
    impl for u64: |it, to| it.to_le_bytes().write(to), |from| Self::from_le_bytes(Field::read(from)?);
    impl[T: Field] for Box<T>: |it, to| T::write(it, to), |from| Self::new(T::read(from)?);
    impl[A: Field, B: Field] for (A, B): |(a, b), to| (a.write(to), b.write(to)), |from| (A::read(from)?, B::read(from)?);
    impl[T: Field] for Option<T>:
        |it, to| { it.is_some().write(to); it.iter().for_each(|it| it.write(to)) },
        |from| if bool::read(from)? { Some(T::read(from)?) } else { None };
    impl[T: Field] for Vec<T>: |it, to| { write_length(it.len(), to); it.iter().for_each(|it| it.write(to)) }, |from| {
        // Each item takes at least a byte or a word, which bounds what a false length can ask for.
        let length = u32::read(from)? as usize;
        let mut items = Self::with_capacity(length.min(from.words.len() + from.bytes.len()));
        (0..length).try_for_each(|_| T::read(from).map(|item| items.push(item)))?;
        items
    };
    impl[T: Field + Ord] for BTreeSet<T>:
        |it, to| { write_length(it.len(), to); it.iter().for_each(|it| it.write(to)) },
        |from| Self::from_iter(Vec::read(from)?);
    impl[K: Field + Ord, V: Field] for BTreeMap<K, V>:
        |it, to| { write_length(it.len(), to); it.iter().for_each(|(key, value)| { key.write(to); value.write(to) }) },
        |from| Self::from_iter(Vec::read(from)?);
}

fn write_length(length: usize, to: &mut Columns) {
    u32::try_from(length).expect("rkyv holds less than 4 GiB").write(to);
}

/// The pattern, the writing and the reading of `{ required, ..; tag: optional, .. }` or `(required, ..)`.
/// It is stored as a bit for each optional field that is not its default, then the fields.
macro_rules! shape {
    (pattern [$($path:tt)*] { $($field:ident),* $(; $($tag:literal: $optional:ident),*)? }) => {
        $($path)* { $($field,)* $($($optional),*)? }
    };
    (write $to:ident { $($field:ident),* $(; $($tag:literal: $optional:ident),*)? }) => {{
        const { assert!(columns::ascend(&[$($($tag),*)?]), "optional fields are listed by their tags") };
        let tags = 0 $($(| u32::from(!crate::is_default($optional)) << $tag)*)?;
        u32::write(&tags, $to);
        $($field.write($to);)*
        $($(if tags & 1 << $tag != 0 { $optional.write($to) })*)?
    }};
    (read $from:ident [$($path:tt)*] { $($field:ident),* $(; $($tag:literal: $optional:ident),*)? }) => {{
        let _tags = $from.tags(stringify!($($path)*), 0 $($(| 1 << $tag)*)?)?;
        $($path)* {
            $($field: Field::read($from)?,)*
            $($($optional: if _tags & 1 << $tag != 0 { Field::read($from)? } else { Default::default() },)*)?
        }
    }};
    (pattern [$($path:tt)*] $fields:tt) => { $($path)* $fields };
    (write $to:ident ($($field:ident),*)) => { shape!(write $to { $($field),* }) };
    (read $from:ident [$($path:tt)*] ($($field:ident),*)) => {{
        $from.tags(stringify!($($path)*), 0)?;
        $(let $field = Field::read($from)?;)*
        $($path)*($($field),*)
    }};
}

pub(super) const fn ascend(tags: &[u32]) -> bool {
    match tags {
        [first, next, ..] => *first < *next && ascend(tags.split_at(1).1),
        _ => true,
    }
}

macro_rules! newtypes {
    ($($name:ident),*) => {
        stored!($(impl for $name: |it, to| it.0.write(to), |from| Self(Field::read(from)?);)*);
    };
}

macro_rules! structs {
    ($($name:ident $shape:tt)*) => {
        stored!($(impl for $name: |shape!(pattern [$name] $shape), to| shape!(write to $shape), |from| shape!(read from [$name] $shape);)*);
    };
}

macro_rules! enums {
    ($($name:ident { $($tag:literal: $variant:ident $shape:tt),* $(,)? })*) => {
        stored!($(impl for $name:
            |it, to| match it {
                $(shape!(pattern [$name::$variant] $shape) => { u8::write(&$tag, to); shape!(write to $shape) })*
            },
            |from| match u8::read(from)? {
                $($tag => shape!(read from [$name::$variant] $shape),)*
                tag => return Err(DecodeError::Newer(format!("variant {tag} of {}", stringify!($name)))),
            };
        )*);
    };
}

macro_rules! events {
    ($($resource:ident($own:ident) { $($kind:literal $version:literal: $variant:ident $shape:tt),* $(,)? })*) => {
        impl Event {
            /// Every kind that this release writes.
            pub const KINDS: &[&str] = &[$($($kind),*),*];

            /// Its kind, and the version of that.
            pub(super) fn stored_as(&self) -> (&'static str, u16) {
                match self { $($(Self::$resource($own::$variant { .. }) => ($kind, $version),)*)* }
            }

            pub(super) fn write(&self, to: &mut Columns) {
                match self { $($(Self::$resource(shape!(pattern [$own::$variant] $shape)) => shape!(write to $shape),)*)* }
            }

            pub(super) fn read(kind: &str, version: u16, from: &mut Reader) -> Result<Self, DecodeError> {
                Ok(match (kind, version) {
                    $($(($kind, $version) => Self::$resource(shape!(read from [$own::$variant] $shape)),)*)*
                    _ => return Err(DecodeError::Newer(format!("version {version} of the event {kind:?}"))),
                })
            }
        }
    };
}

macro_rules! sections {
    ($($name:literal $version:literal: $field:ident),* $(,)?) => {
        pub(super) fn write_sections(Stored { $($field),* }: &Stored) -> Vec<Section> {
            let mut sections = Vec::new();
            $(if !crate::is_default($field) {
                let mut columns = Columns::new();
                $field.write(&mut columns);
                sections.push(Section { name: $name.into(), version: $version, columns });
            })*
            sections
        }

        pub(super) fn read_sections<'a>(sections: impl Iterator<Item = (&'a str, u16, Reader<'a>)>) -> Result<Stored, DecodeError> {
            let mut stored = Stored::default();
            for (name, version, mut reader) in sections {
                match (name, version) {
                    $(($name, $version) => stored.$field = Field::read(&mut reader)?,)*
                    (name, version) => return Err(DecodeError::Newer(format!("version {version} of the section {name:?}"))),
                }
                reader.finish()?;
            }
            Ok(stored)
        }
    };
}

pub(super) use {enums, events, newtypes, sections, shape, stored, structs};
