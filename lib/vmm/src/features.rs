//! The processor's features that a guest may have begun to use, and would fault without.
//!
//! They are read from KVM, since hosts of one model differ by their kernel, its arguments and their
//! microcode. Those that cannot fault are left out: hints, mitigations, and `rdrand`, `rdseed`, `rtm` and
//! `xsaves`, which kernels and microcode hide for errata while the instructions still run.

use std::io;

use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use serde::Deserialize;

use self::Register::{Eax, Ebx, Ecx, Edx};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// A word of `cpuid`: its leaf, its subleaf and its register.
pub(crate) type Word = (u32, u32, Register);

/// Each word with its bits, named as in `/proc/cpuinfo`. Stamps number them in this order, so new ones
/// go in new rows at the end.
#[rustfmt::skip]
const TABLE: [(Word, &[(u32, &str)]); 9] = [
    ((1, 0, Ecx), &[
        (1, "pclmulqdq"), (9, "ssse3"), (12, "fma"), (13, "cx16"), (17, "pcid"), (19, "sse4_1"), (20, "sse4_2"),
        (22, "movbe"), (23, "popcnt"), (25, "aes"), (26, "xsave"), (28, "avx"), (29, "f16c"),
    ]),
    ((7, 0, Ebx), &[
        (0, "fsgsbase"), (3, "bmi1"), (5, "avx2"), (7, "smep"), (8, "bmi2"), (10, "invpcid"),
        (14, "mpx"), (16, "avx512f"), (17, "avx512dq"), (19, "adx"), (20, "smap"), (21, "avx512ifma"),
        (23, "clflushopt"), (24, "clwb"), (28, "avx512cd"), (29, "sha_ni"), (30, "avx512bw"), (31, "avx512vl"),
    ]),
    ((7, 0, Ecx), &[
        (1, "avx512vbmi"), (2, "umip"), (3, "pku"), (5, "waitpkg"), (6, "avx512_vbmi2"), (7, "shstk"), (8, "gfni"),
        (9, "vaes"), (10, "vpclmulqdq"), (11, "avx512_vnni"), (12, "avx512_bitalg"), (14, "avx512_vpopcntdq"),
        (16, "la57"), (22, "rdpid"), (27, "movdiri"), (28, "movdir64b"),
    ]),
    ((7, 0, Edx), &[
        (8, "avx512_vp2intersect"), (14, "serialize"), (16, "tsxldtrk"), (20, "ibt"), (22, "amx_bf16"),
        (23, "avx512_fp16"), (24, "amx_tile"), (25, "amx_int8"),
    ]),
    ((7, 1, Eax), &[
        (0, "sha512"), (1, "sm3"), (2, "sm4"), (4, "avx_vnni"), (5, "avx512_bf16"), (7, "cmpccxadd"), (17, "fred"),
        (21, "amx_fp16"), (23, "avx_ifma"), (26, "lam"),
    ]),
    ((7, 1, Edx), &[
        (4, "avx_vnni_int8"), (5, "avx_ne_convert"), (8, "amx_complex"), (10, "avx_vnni_int16"), (19, "avx10"),
        (21, "apx"),
    ]),
    ((0xd, 1, Eax), &[(0, "xsaveopt"), (1, "xsavec")]),
    ((0x8000_0001, 0, Ecx), &[(5, "abm"), (6, "sse4a"), (11, "xop"), (16, "fma4")]),
    ((0x8000_0001, 0, Edx), &[(26, "pdpe1gb"), (27, "rdtscp")]),
];

/// Each feature's bit in a stamp, its word, its bit there, and its name.
fn all() -> impl Iterator<Item = (u128, Word, u32, &'static str)> {
    let features = TABLE.into_iter().flat_map(|(word, bits)| bits.iter().map(move |bit| (word, *bit)));
    features.enumerate().map(|(index, (word, (bit, name)))| (1 << index, word, bit, name))
}

/// The features that these bits of a word stand for.
pub(crate) fn in_word(word: Word, bits: u32) -> u128 {
    all().filter(|it| it.1 == word && bits >> it.2 & 1 == 1).map(|it| it.0).sum()
}

pub(crate) fn named(names: &[&str]) -> u128 {
    all().filter(|it| names.contains(&it.3)).map(|it| it.0).sum()
}

pub(crate) fn names(features: u128) -> String {
    let names = Vec::from_iter(all().filter(|it| features & it.0 != 0).map(|it| it.3));
    if names.is_empty() { "features that only a newer aenv knows".into() } else { names.join(", ") }
}

/// Control-flow enforcement, which KVM gives guests from Linux 6.18 on.
pub(crate) fn cet() -> u128 {
    named(&["shstk", "ibt"])
}

/// What KVM can give a guest here.
pub(crate) fn of_kvm() -> io::Result<u128> {
    let supported = kvm_ioctls::Kvm::new()?.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let words = supported.as_slice().iter().flat_map(|it| {
        let registers = [(Eax, it.eax), (Ebx, it.ebx), (Ecx, it.ecx), (Edx, it.edx)];
        registers.map(|(register, bits)| in_word((it.function, it.index, register), bits))
    });
    Ok(words.fold(0, |all, these| all | these))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_stamps_keep_their_meaning() {
        assert_eq!(
            names(1 | 1 << 20 | 1 << 36 | 1 << 50 | 1 << 78),
            "pclmulqdq, avx512f, shstk, ibt, rdtscp"
        );
        assert_eq!(in_word((7, 0, Ecx), 1 << 7 | 1) | in_word((7, 0, Edx), 1 << 20), cet());
    }
}
