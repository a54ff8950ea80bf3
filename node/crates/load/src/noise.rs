//! Values that nothing on the way can compress.

use bytes::Bytes;

/// Random bytes, of which each value is a slice.
pub struct Noise(Bytes);

impl Noise {
    pub fn new(bytes: usize) -> Self {
        let mut noise = vec![0; bytes];
        rand::fill(&mut noise[..]);
        Self(noise.into())
    }

    /// A value of so many bytes, which must be fewer than the noise has.
    pub fn value(&self, bytes: usize) -> Bytes {
        let start = rand::random_range(0..self.0.len() - bytes);
        self.0.slice(start..start + bytes)
    }
}
