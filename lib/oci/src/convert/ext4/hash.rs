//! The hash that orders an indexed directory: ext4's `tea`, the shortest of those with a seed.

pub(super) const TEA: u64 = 2;
pub(super) const SEED: [u32; 4] = [0x7c1f_52a9, 0xe04b_3d86, 0x19a7_c6f3, 0xb258_0e4d];

pub(super) fn of(name: &[u8]) -> u64 {
    let mut state = [SEED[0], SEED[1]];
    for start in (0..name.len()).step_by(16) {
        let rest = &name[start..];
        // Bytes are shifted into words that start out as the remaining length, repeated.
        let mut key = [u32::from_ne_bytes([rest.len().to_le_bytes()[0]; 4]); 4];
        for (index, &byte) in rest.iter().take(16).enumerate() {
            key[index / 4] = key[index / 4] << 8 | u32::from(byte);
        }
        let ([mut left, mut right], mut sum) = (state, 0_u32);
        for _ in 0..16 {
            sum = sum.wrapping_add(0x9e37_79b9);
            left = left.wrapping_add(mix(right, sum, key[0], key[1]));
            right = right.wrapping_add(mix(left, sum, key[2], key[3]));
        }
        state = [state[0].wrapping_add(left), state[1].wrapping_add(right)];
    }
    // The lowest bit marks collisions in an index, and the highest value the end of a listing.
    (state[0] & !1).min(0xffff_fffc).into()
}

fn mix(half: u32, sum: u32, first: u32, second: u32) -> u32 {
    (half << 4).wrapping_add(first) ^ half.wrapping_add(sum) ^ (half >> 5).wrapping_add(second)
}
