//! A producer's `values_crc32c`: the checksum of each value's length and bytes, in order.

use raftlog_core::extend_crc32c;
use raftlog_proto::Failure;

use crate::entry::request::AppendView;

/// Short values are gathered up to this size, since each call of the checksum has a fixed cost.
const GATHERED_BYTES: usize = 8 << 10;

pub(super) struct ValuesChecksum {
    before_gathered: u32,
    gathered: Vec<u8>,
}

impl ValuesChecksum {
    pub(super) fn after(checksum: u32) -> Self {
        Self { before_gathered: checksum, gathered: Vec::with_capacity(GATHERED_BYTES) }
    }

    pub(super) fn add(&mut self, value: &[u8]) {
        self.gathered.extend_from_slice(&(value.len() as u32).to_le_bytes());
        if self.gathered.len() + value.len() + size_of::<u32>() <= GATHERED_BYTES {
            self.gathered.extend_from_slice(value);
        } else {
            self.before_gathered = extend_crc32c(self.get(), value);
            self.gathered.clear();
        }
    }

    pub(super) fn get(&self) -> u32 {
        extend_crc32c(self.before_gathered, &self.gathered)
    }
}

/// Adds the values of a request to a checksum.
pub(crate) fn checksum_after(before: u32, request: &AppendView<'_>) -> Result<u32, Failure> {
    let mut checksum = ValuesChecksum::after(before);
    for record in request.parsed_records() {
        checksum.add(record?.value);
    }
    Ok(checksum.get())
}

/// Adds one value to a checksum.
pub fn extend_checksum(checksum: u32, value: &[u8]) -> u32 {
    let length = (value.len() as u32).to_le_bytes();
    crc32c::crc32c_append(crc32c::crc32c_append(checksum, &length), value)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn gathering_changes_no_checksum(
            before: u32,
            lengths in prop::collection::vec(prop_oneof![0..200_usize, 0..20_000_usize], 0..20),
        ) {
            let mut gathered = ValuesChecksum::after(before);
            let mut one_by_one = before;
            for length in lengths {
                let value = vec![length as u8; length];
                gathered.add(&value);
                one_by_one = extend_checksum(one_by_one, &value);
            }
            prop_assert_eq!(gathered.get(), one_by_one);
        }
    }
}
