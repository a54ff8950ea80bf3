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
        }
    }
}
