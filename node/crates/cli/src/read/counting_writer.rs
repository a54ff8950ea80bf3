//! Writes a group's records, and tells how many of them have been taken.
//!
//! A write to a pipe shows only that the pipe had room. So each piece is written to an empty pipe,
//! and counts once the pipe is empty again. A reader such as `head` also throws away the rest of
//! what it has read. So a piece of several records counts only when the reader has come back for
//! the next piece, and the first records and each page's last are pieces of their own.
//!
//! A socket is treated as a pipe, since that is what Node.js and some shells give a child.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionread};
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::sockopt::socket_error;

use crate::record_format::Printed;

/// A reader that stops among so many records has exactly those committed that it has read.
const SINGLE_RECORDS: u64 = 1000;
/// After the single records, a piece has at most the records written since then, divided by this. That
/// bounds how many records the next run repeats.
const GROWTH: u64 = 16;
/// What a pipe holds by default.
const PIECE_BYTES: usize = 64 << 10;
/// Linux has no event for a pipe that has become empty. A busy reader is done within so many checks.
const QUICK_CHECKS: u32 = 200;
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

pub struct CountingWriter {
    output: File,
    records_written: u64,
}

/// How many of a page's records have been taken, and why the rest have not.
pub struct Taken {
    pub records: usize,
    pub outcome: io::Result<()>,
}

impl CountingWriter {
    pub fn new(output: OwnedFd) -> Self {
        Self { output: output.into(), records_written: 0 }
    }

    /// Blocks until all the records have been taken, or the reader has gone.
    pub fn write(&mut self, printed: &Printed) -> Taken {
        let mut records = 0;
        let outcome =
            self.write_counting(printed, &mut records).map_err(|error| match error.kind() {
                io::ErrorKind::ConnectionReset => io::ErrorKind::BrokenPipe.into(),
                _ => error,
            });
        Taken { records, outcome }
    }

    fn write_counting(
        &mut self,
        Printed { bytes, ends }: &Printed,
        taken: &mut usize,
    ) -> io::Result<()> {
        let kind = self.output.metadata()?.file_type();
        if !kind.is_fifo() && !kind.is_socket() {
            self.output.write_all(bytes)?;
            // The position will outlast a power cut, so the records must too.
            if kind.is_file() {
                self.output.sync_data()?;
            }
            *taken = ends.len();
        }
        let mut written = *taken;
        while written < ends.len() {
            let start = written.checked_sub(1).map_or(0, |previous| ends[previous]);
            let fitting =
                ends[written..ends.len() - 1].partition_point(|&end| end - start <= PIECE_BYTES);
            let allowed = self.records_written.saturating_sub(SINGLE_RECORDS) / GROWTH;
            let count = fitting.min(allowed as usize).max(1);
            self.output.write_all(&bytes[start..ends[written + count - 1]])?;
            self.records_written += count as u64;
            self.wait_until_empty(kind.is_socket())?;
            *taken = if count == 1 { written + 1 } else { written };
            written += count;
        }
        Ok(())
    }

    fn wait_until_empty(&self, is_socket: bool) -> io::Result<()> {
        let is_empty = || match is_socket {
            true => is_socket_empty(&self.output),
            false => Ok(ioctl_fionread(&self.output)? == 0),
        };
        for _ in 0..QUICK_CHECKS {
            if is_empty()? {
                return Ok(());
            }
            std::thread::yield_now();
        }
        let mut pause = FIRST_PAUSE;
        loop {
            let timeout = Timespec::try_from(pause).map_err(io::Error::other)?;
            let has_no_reader =
                match poll(&mut [PollFd::new(&self.output, PollFlags::empty())], Some(&timeout)) {
                    Err(Errno::INTR) => false,
                    ready => ready? > 0,
                };
            if is_empty()? {
                return Ok(());
            } else if has_no_reader {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            pause = (pause + pause / 4).min(LONGEST_PAUSE);
        }
    }
}

/// Fails if the queue is empty only because the peer has closed its end, which throws away what the
/// peer had not read and leaves an error on the socket.
#[allow(unsafe_code)]
fn is_socket_empty(socket: &File) -> io::Result<bool> {
    const SIOCOUTQ: Opcode = 0x5411;
    // SAFETY: this request writes one C int, the length of the socket's send queue, and nothing else.
    let unread = unsafe { ioctl(socket, Getter::<SIOCOUTQ, c_int>::new()) }?;
    socket_error(socket)??;
    Ok(unread == 0)
}
