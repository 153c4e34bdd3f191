//! A cached chunk's file is harmed. Each read then fails, or gives the bytes that were written.

#![no_main]

use arbitrary::Arbitrary;

#[derive(Arbitrary, Debug)]
struct Input {
    len: u16,
    reads: [(u16, u16); 4],
    harms: Vec<Harm>,
}

/// Places count back from the end, where the checksums are. No harm computes a checksum.
#[derive(Arbitrary, Debug)]
enum Harm {
    Flip {
        back: u16,
        bit: u8,
    },
    Zero {
        back: u16,
        len: u16,
    },
    Truncate {
        back: u16,
    },
    /// Two pages change places, and their checksums with them.
    Swap(u8, u8),
}

const PAGE: usize = 4096;

fn harm(file: &mut Vec<u8>, len: usize, harm: &Harm) {
    let end = file.len();
    let Some(last) = end.checked_sub(1) else { return };
    let place = |back: u16| last - usize::from(back) % end;
    match *harm {
        Harm::Flip { back, bit } => file[place(back)] ^= 1 << (bit % 8),
        Harm::Zero { back, len } => file[place(back)..end.min(place(back) + usize::from(len))].fill(0),
        Harm::Truncate { back } => file.truncate(place(back)),
        Harm::Swap(a, b) if len >= PAGE && end >= len + len / PAGE * 4 => {
            let [a, b] = [a, b].map(|page| usize::from(page) % (len / PAGE));
            (0..PAGE).for_each(|n| file.swap(a * PAGE + n, b * PAGE + n));
            (0..4).for_each(|n| file.swap(len + a * 4 + n, len + b * 4 + n));
        }
        Harm::Swap(..) => {}
    }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let len = usize::from(input.len) + 1;
    let mut data = Vec::from_iter(0..251).repeat(len.div_ceil(251));
    data.truncate(len);
    let harms = |file: &mut Vec<u8>| input.harms.iter().take(4).for_each(|it| harm(file, len, it));
    aenv_layerstore::fuzz::chunk_file(&data, harms, &input.reads.map(|(at, len)| (at.into(), len.into())));
});
