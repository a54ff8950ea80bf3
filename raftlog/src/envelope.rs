//! The envelope that every file begins with: magic number, format version and checksum.
//!
//! The envelope itself never changes, so a file of a newer version is told from a damaged one.

use std::path::Path;

use crate::{Error, Result};

pub(crate) const ENVELOPE_BYTES: usize = 16;

/// One kind of file, at the version that this build writes.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// The file's first eight bytes.
    pub magic: [u8; 8],
    /// Raised whenever an older build would misread the file.
    pub version: u32,
}

impl Format {
    /// The envelope, followed by `payload`.
    pub fn wrap(&self, payload: &[u8]) -> Vec<u8> {
        let label = [&self.magic[..], &self.version.to_le_bytes()].concat();
        let checksum = crc32c::crc32c_append(crc32c::crc32c(&label), payload);
        [&label, &checksum.to_le_bytes()[..], payload].concat()
    }

    /// Checks `bytes`, which must be exactly what `wrap` returned, and returns the payload.
    pub fn unwrap<'a>(&self, bytes: &'a [u8], path: &Path) -> Result<&'a [u8]> {
        let Some((envelope, payload)) = bytes.split_first_chunk::<ENVELOPE_BYTES>() else {
            return Err(Error::damaged(path, bytes.len() as u64, "the file is cut short"));
        };
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|byte| envelope[at + byte]));
        let version = word(8);
        let checksum = word(12);
        if envelope[..8] != self.magic {
            return Err(Error::damaged(path, 0, "the magic number is wrong"));
        }
        if checksum != crc32c::crc32c_append(crc32c::crc32c(&envelope[..12]), payload) {
            return Err(Error::damaged(path, 0, "the checksum does not match"));
        }
        if version != self.version {
            let path = path.to_owned();
            return Err(Error::UnknownVersion { path, found: version, known: self.version });
        }
        Ok(payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: Format = Format { magic: *b"TESTFILE", version: 1 };

    #[test]
    fn any_flipped_bit_or_lost_byte_is_damage() {
        let good = FORMAT.wrap(b"payload");
        let path = Path::new("f");
        assert_eq!(FORMAT.unwrap(&good, path).unwrap(), b"payload");
        for bit in 0..good.len() * 8 {
            let mut bad = good.clone();
            bad[bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(FORMAT.unwrap(&bad, path), Err(Error::Damaged { .. })));
            assert!(matches!(FORMAT.unwrap(&good[..bit / 8], path), Err(Error::Damaged { .. })));
        }
    }

    #[test]
    fn a_newer_version_is_named_and_not_called_damage() {
        let newer = Format { version: 2, ..FORMAT }.wrap(b"payload");
        let error = FORMAT.unwrap(&newer, Path::new("f")).unwrap_err();
        assert!(matches!(error, Error::UnknownVersion { found: 2, known: 1, .. }));
    }
}
