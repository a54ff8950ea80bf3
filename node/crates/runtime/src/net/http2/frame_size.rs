//! Asks clients for small frames, and takes large ones all the same.
//!
//! `h2` keeps a buffer as large as the largest frame that a connection has carried, so a node with many clients
//! wants small frames. But a simple sender does not read what the node asks for, and `h2` would close its
//! connection. `h2` has one setting for what it asks for and what it takes, so the request is changed on its way
//! out. A connection that does carry a large frame is charged for the buffer.

use bytes::{Buf, Bytes};

use crate::net::http2::frames::{DEFAULT_FRAME_BYTES, FRAME_HEADER_BYTES, FrameHeader};

const SETTING_BYTES: usize = 6;
const SETTINGS_MAX_FRAME_SIZE: u16 = 0x5;

/// What is sent in place of the SETTINGS frame with which a server begins. Both have the same length.
#[derive(Default)]
pub(crate) struct ChangedSettings {
    /// `None` until the server first writes.
    unsent: Option<Bytes>,
}

impl ChangedSettings {
    /// The bytes to write in place of the start of `output`, until the whole frame has been written.
    pub(crate) fn in_place_of(&mut self, output: &[u8]) -> Option<Bytes> {
        let unsent = self.unsent.get_or_insert_with(|| asking_for_small_frames(output).into());
        (!unsent.is_empty()).then(|| unsent.clone())
    }

    pub(crate) fn note_written(&mut self, bytes: usize) {
        self.unsent.iter_mut().for_each(|unsent| unsent.advance(bytes.min(unsent.len())));
    }
}

fn asking_for_small_frames(output: &[u8]) -> Vec<u8> {
    let header = FrameHeader::parse(output).expect("h2 writes its settings in one piece");
    let mut frame = output[..header.frame_bytes()].to_vec();
    for setting in frame[FRAME_HEADER_BYTES..].chunks_exact_mut(SETTING_BYTES) {
        let (id, value) = setting.split_at_mut(size_of::<u16>());
        if *id == SETTINGS_MAX_FRAME_SIZE.to_be_bytes() {
            value.copy_from_slice(&(DEFAULT_FRAME_BYTES as u32).to_be_bytes());
        }
    }
    frame
}

/// What a frame leaves behind, beyond the buffer that every connection has. A buffer grows by doubling.
pub(crate) fn added_buffer_bytes(largest_frame_bytes: usize) -> usize {
    2 * largest_frame_bytes.saturating_sub(DEFAULT_FRAME_BYTES)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::{AsyncWriteExt, duplex, join};

    use super::*;
    use crate::net::http2::frames::{PREFACE_BYTES, frame};
    use crate::net::http2::testing::{LAST, accept_call, begin_call, chunks_of, metered};
    use crate::net::memory::MemoryPool;

    #[tokio::test(start_paused = true)]
    async fn a_client_is_asked_for_small_frames_however_the_writes_are_cut() {
        let (client_output, server_input) = duplex(1 << 20);
        let (server_output, client_input) = duplex(5);
        let (client, server) =
            (join(client_input, client_output), join(server_input, server_output));
        let server = metered(server, &MemoryPool::unlimited());
        let ((_response, mut upload), (body, _responder)) =
            tokio::join!(begin_call(client), accept_call(server));
        // The paused clock moves on only once the client has the settings.
        tokio::time::sleep(Duration::from_secs(1)).await;
        upload.send_data(vec![0; 2 * DEFAULT_FRAME_BYTES].into(), LAST).unwrap();
        assert_eq!(
            Vec::from_iter(chunks_of(body).await.iter().map(Bytes::len)),
            [DEFAULT_FRAME_BYTES; 2]
        );
    }

    #[tokio::test]
    async fn a_connection_is_charged_for_its_largest_frame() {
        const UNKNOWN_KIND: u8 = 0xff;
        let (mut client, server) = duplex(1 << 20);
        let pool = MemoryPool::unlimited();
        let mut server = metered(server, &pool);
        let idle_bytes = pool.used_bytes();
        let frames = [100_000, 10].map(|bytes| frame(UNKNOWN_KIND, &vec![0; bytes]));
        client.write_all(&[vec![0; PREFACE_BYTES], frames.concat()].concat()).await.unwrap();
        drop(client);
        tokio::io::copy(&mut server, &mut tokio::io::sink()).await.unwrap();
        assert_eq!(pool.used_bytes() - idle_bytes, 2 * (100_000 - DEFAULT_FRAME_BYTES));
    }
}
