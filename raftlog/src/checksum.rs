//! CRC-32C over whole entries.
//!
//! `crc-fast` folds with carry-less multiplication, which is several times faster on kilobytes than
//! the `crc32c` crate. It is slower to begin, so headers and index items stay with that crate.

use crc_fast::{CrcAlgorithm, Digest};

/// The checksum of some earlier bytes followed by `bytes`. The checksum of no bytes is 0.
pub fn extend_crc32c(earlier: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!earlier).into());
    digest.update(bytes);
    digest.finalize() as u32
}

/// Below this size, the `crc32c` crate is the faster.
const SHORT_BYTES: usize = 256;
/// Castagnoli's polynomial, with the coefficient of x^0 in the highest bit, as in all that follows.
const POLYNOMIAL: u32 = 0x82f6_3b78;
/// The polynomial x^8, which a checksum is multiplied by for each byte that follows.
const ONE_BYTE: u32 = 1 << 23;
/// The factors for 1, 2, 4, 8 and more bytes.
const POWERS: [u32; 32] = {
    let mut powers = [ONE_BYTE; 32];
    let mut bit = 1;
    while bit < powers.len() {
        powers[bit] = multiply(powers[bit - 1], powers[bit - 1]);
        bit += 1;
    }
    powers
};

/// The checksum of these bytes alone.
pub fn crc32c_of(bytes: &[u8]) -> u32 {
    if bytes.len() < SHORT_BYTES { crc32c::crc32c(bytes) } else { extend_crc32c(0, bytes) }
}

/// The checksum of two pieces together, from the checksum of each. Both crates can do this too, but they
/// build matrices for it, which takes longer than the rest of a small append.
pub fn join_crc32c(earlier: u32, later: u32, later_bytes: u32) -> u32 {
    let factors = POWERS.iter().enumerate().filter(|(bit, _)| later_bytes >> bit & 1 == 1);
    factors.fold(earlier, |product, (_, &factor)| multiply(product, factor)) ^ later
}

/// Multiplies two polynomials, modulo [`POLYNOMIAL`].
const fn multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    while left != 0 {
        product ^= right * (left >> 31);
        left <<= 1;
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
    }
    product
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_checksums_equal_those_of_the_crc32c_crate(
            earlier: u32,
            bytes in prop::collection::vec(any::<u8>(), 0..5000),
            skipped in 0..64_usize,
        ) {
            let bytes = &bytes[skipped.min(bytes.len())..];
            prop_assert_eq!(extend_crc32c(earlier, bytes), crc32c::crc32c_append(earlier, bytes));
            prop_assert_eq!(crc32c_of(bytes), crc32c::crc32c(bytes));
        }

        #[test]
        fn joining_two_checksums_equals_the_crc32c_crate(earlier: u32, later: u32, bytes in 1..u32::MAX) {
            let expected = crc32c::crc32c_combine(earlier, later, bytes as usize);
            prop_assert_eq!(join_crc32c(earlier, later, bytes), expected);
        }
    }
}
