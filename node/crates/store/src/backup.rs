//! The backup file: an envelope, and then parts that each have a length and a checksum.
//!
//! Each checksum goes on from the one before, and the last part says that it is the last. So a
//! file that is changed, reordered or cut off anywhere is refused.
//!
//! The first part names the cluster version. A binary of version 1 does not see that field. Its
//! `backup` command must still copy and check a newer cluster's file, so the envelope stays at
//! version 1. But its `restore` must not open one. So from version 2 on, two empty parts follow in
//! an order that it refuses to restore: an entry, and then a piece of snapshot.

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{BufMut, Bytes};
use prost::Message;
use raftlog_core::{Entry, Format};
use raftlog_state::stored::backup_part::Kind;
use raftlog_state::stored::{BackupEntry, BackupPart, EntryId, FileId};
use raftlog_state::version::Version;

const FORMAT: Format = Format { magic: *b"RLOGBKUP", version: 1 };
const MAX_PART_BYTES: usize = Entry::MAX_BODY_BYTES + 1024;

fn parts_that_stop_version_1() -> [Kind; 2] {
    let entry = BackupEntry { id: Some(EntryId::default()), body: Bytes::new() };
    [Kind::Entry(entry), Kind::Snapshot(Bytes::new())]
}

pub struct Writer {
    output: Vec<u8>,
    checksum: u32,
}

impl Writer {
    pub fn new(cluster_id: &str, version: Version) -> Self {
        let mut writer = Self { output: FORMAT.wrap(&[]), checksum: 0 };
        let kind = Some(Kind::ClusterId(cluster_id.to_owned()));
        writer.write(&BackupPart { kind, version: version.to_field(), file: None });
        if version > Version::FIRST {
            for kind in parts_that_stop_version_1() {
                writer.part(kind);
            }
        }
        writer
    }

    /// A piece of a file of the archive. It has the kind of a piece of snapshot, so that any release can copy it.
    pub fn file(&mut self, id: FileId, piece: Bytes) {
        self.write(&BackupPart { kind: Some(Kind::Snapshot(piece)), file: Some(id), version: 0 });
    }

    pub fn snapshot(&mut self, piece: Bytes) {
        self.part(Kind::Snapshot(piece));
    }

    pub fn entry(&mut self, Entry { id, body }: Entry) {
        self.part(Kind::Entry(BackupEntry { id: Some(id.into()), body }));
    }

    pub fn end(&mut self) {
        self.part(Kind::End(true));
    }

    /// How much has been written since the last [`Writer::take`].
    pub fn len(&self) -> usize {
        self.output.len()
    }

    pub fn is_empty(&self) -> bool {
        self.output.is_empty()
    }

    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.output).into()
    }

    fn part(&mut self, kind: Kind) {
        self.write(&BackupPart { kind: Some(kind), ..BackupPart::default() });
    }

    fn write(&mut self, part: &BackupPart) {
        let start = self.output.len();
        self.output.put_u32_le(part.encoded_len() as u32);
        part.encode_raw(&mut self.output);
        self.checksum = crc32c::crc32c_append(self.checksum, &self.output[start..]);
        self.output.put_u32_le(self.checksum);
    }
}

pub enum Part {
    /// A piece of a file of the archive. The pieces of one file follow each other.
    File(FileId, Bytes),
    Snapshot(Bytes),
    Entry(Entry),
}

pub struct Reader<R> {
    pub cluster_id: String,
    /// The cluster version, which may be newer than this build can restore.
    pub version: Version,
    input: R,
    /// For messages.
    path: PathBuf,
    position: u64,
    checksum: u32,
}

impl<R: Read> Reader<R> {
    pub fn new(input: R, path: &Path) -> Result<Self> {
        let mut reader = Self {
            cluster_id: String::new(),
            version: Version::FIRST,
            input,
            path: path.to_owned(),
            position: 0,
            checksum: 0,
        };
        let magic = reader.bytes(FORMAT.magic.len())?;
        ensure!(
            magic == FORMAT.magic,
            "{} is not a raftlog backup. If it is compressed, unpack it",
            path.display()
        );
        FORMAT.unwrap(&[magic, reader.bytes(8)?].concat(), path)?;
        let BackupPart { kind: Some(Kind::ClusterId(cluster_id)), version, .. } = reader.part()?
        else {
            return Err(reader.damage("it names no cluster"));
        };
        let version = Version::from_field(version);
        if version > Version::FIRST {
            for expected in parts_that_stop_version_1() {
                if reader.kind()? != expected {
                    return Err(reader.damage("it does not begin as its version should"));
                }
            }
        }
        Ok(Self { cluster_id, version, ..reader })
    }

    /// `None` at the end of a file that is whole.
    pub fn next_part(&mut self) -> Result<Option<Part>> {
        let BackupPart { kind, file, .. } = self.part()?;
        match kind.ok_or_else(|| self.damage("a part is unknown"))? {
            Kind::Snapshot(piece) => Ok(Some(match file {
                Some(id) => Part::File(id, piece),
                None => Part::Snapshot(piece),
            })),
            Kind::Entry(BackupEntry { id: Some(id), body }) => {
                Ok(Some(Part::Entry(Entry { id: id.into(), body })))
            }
            Kind::End(_) if self.input.read(&mut [0])? == 0 => Ok(None),
            _ => Err(self.damage("something follows that does not belong there")),
        }
    }

    fn kind(&mut self) -> Result<Kind> {
        self.part()?.kind.ok_or_else(|| self.damage("a part is unknown"))
    }

    fn part(&mut self) -> Result<BackupPart> {
        let prefix = self.bytes(4)?;
        let length = u32::from_le_bytes(prefix[..].try_into()?) as usize;
        if length > MAX_PART_BYTES {
            return Err(self.damage("a part has an impossible length"));
        }
        let encoded = Bytes::from(self.bytes(length)?);
        self.checksum = crc32c::crc32c_append(self.checksum, &prefix);
        self.checksum = crc32c::crc32c_append(self.checksum, &encoded);
        if self.bytes(4)? != self.checksum.to_le_bytes() {
            return Err(self.damage("a part fails its checksum"));
        }
        BackupPart::decode(encoded).map_err(|_| self.damage("a part is unknown"))
    }

    fn bytes(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        let path = self.path.display();
        match self.input.read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                bail!("{path} is cut off after byte {}: it is not a whole backup", self.position)
            }
            read => read.with_context(|| format!("cannot read {path}"))?,
        }
        self.position += count as u64;
        Ok(bytes)
    }

    fn damage(&self, problem: &str) -> anyhow::Error {
        anyhow!("{} is damaged before byte {}: {problem}", self.path.display(), self.position)
    }
}

#[cfg(test)]
mod tests {
    use raftlog_core::{EntryId, LogIndex};

    use super::*;

    fn parts(file: &[u8]) -> Result<usize> {
        let mut reader = Reader::new(file, Path::new("f"))?;
        std::iter::from_fn(|| reader.next_part().transpose())
            .try_fold(0, |count, part| part.map(|_| count + 1))
    }

    #[test]
    fn any_flipped_bit_lost_end_or_further_byte_is_refused() {
        let mut writer = Writer::new("c", Version::MAX);
        writer.snapshot("snapshot".into());
        writer.entry(Entry {
            id: EntryId { term: 1, leader: 2, index: LogIndex(3) },
            body: "body".into(),
        });
        writer.end();
        let good = writer.take().to_vec();
        assert_eq!(parts(&good).unwrap(), 2);
        for bit in 0..good.len() * 8 {
            let mut bad = good.clone();
            bad[bit / 8] ^= 1 << (bit % 8);
            assert!(parts(&bad).is_err(), "bit {bit}");
            assert!(parts(&good[..bit / 8]).unwrap_err().to_string().contains("cut off"));
        }
        assert!(parts(&[&good[..], b"\0"].concat()).is_err());
    }

    #[test]
    fn a_newer_version_is_named() {
        let error = parts(&Format { version: 2, ..FORMAT }.wrap(&[])).unwrap_err().to_string();
        assert!(error.contains("format version 2"), "{error}");
    }
}
