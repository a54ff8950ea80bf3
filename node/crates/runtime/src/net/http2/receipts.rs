//! Shows a caller that its slow upload is arriving.
//!
//! On a thin link a caller's pings wait behind its own upload, and `h2` says nothing until half a window has
//! arrived. The caller would take that silence for a dead node. So while data keeps arriving and `h2` writes
//! nothing, a *receipt* goes back twice a second.
//!
//! A receipt is a WINDOW_UPDATE of one byte for the connection: a frame that every implementation takes, and
//! that none answers. `h2` does not know of those bytes. That is harmless, because the connection's window is
//! 1 GiB, which a caller never fills, and which would take 17 years of receipts to overflow.
//!
//! A receipt in the middle of one of `h2`'s frames would corrupt the stream. So a receipt is begun only when
//! `h2` flushes, and nothing else is written until the receipt is complete.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use raftlog_client::net::Traffic;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::env::Instant;
use crate::net::http2::frames::{WINDOW_UPDATE, frame};

const RECEIPT_INTERVAL: Duration = Duration::from_millis(500);

fn receipt() -> Vec<u8> {
    let added_bytes = 1_u32;
    frame(WINDOW_UPDATE, &added_bytes.to_be_bytes())
}

/// A server's socket, which adds receipts to what is written.
pub struct WithReceipts<S> {
    socket: S,
    received: Option<Arc<Traffic>>,
    /// `None` until the server has sent its settings, which must come first.
    wrote_at: Option<Instant>,
    /// What is left of a receipt that the socket has not taken whole.
    unsent: Bytes,
}

impl<S: AsyncWrite + Unpin> WithReceipts<S> {
    /// The caller counts what it reads on `received`. With `None`, as for another protocol than
    /// HTTP/2, no receipt is ever sent.
    pub fn new(socket: S, received: Option<Arc<Traffic>>) -> Self {
        Self { socket, received, wrote_at: None, unsent: Bytes::new() }
    }

    fn is_receipt_due(&self) -> bool {
        let Some((received, wrote_at)) = self.received.as_ref().zip(self.wrote_at) else {
            return false;
        };
        received.progressed_at().is_some_and(|read_at| read_at > wrote_at + RECEIPT_INTERVAL)
    }

    fn poll_finish_receipt(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unsent.advance(written),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WithReceipts<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WithReceipts<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_finish_receipt(context))?;
        let written = ready!(Pin::new(&mut self.socket).poll_write_vectored(context, parts))?;
        self.wrote_at = Some(Instant::now());
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unsent.is_empty() && self.is_receipt_due() {
            self.unsent = receipt().into();
            self.wrote_at = Some(Instant::now());
        }
        ready!(self.poll_finish_receipt(context))?;
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use h2::SendStream;
    use http::Response;
    use parking_lot::Mutex;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, join};
    use tokio::time::sleep;

    use super::*;
    use crate::env::Socket;
    use crate::net::http2::frames::{DEFAULT_FRAME_BYTES, FrameHeader, HEADERS};
    use crate::net::http2::testing::{
        LAST, MORE_FOLLOWS, WIDE_BYTES, accept_call, begin_call, chunks_of, metered,
    };
    use crate::net::memory::MemoryPool;

    const CONTINUATION: u8 = 0x9;
    const END_HEADERS: u8 = 0x4;
    /// Less than a frame's header, so that every frame is cut, and every receipt too.
    const NARROW_BYTES: usize = 5;
    const UPLOAD_INTERVAL: Duration = Duration::from_millis(300);

    /// What a server has written, and how much of that it had written at each flush.
    #[derive(Default)]
    struct Output {
        bytes: Vec<u8>,
        flushed_at: Vec<usize>,
    }

    impl Output {
        /// The whole frames, each with the position of its end.
        fn frames(&self) -> Vec<(FrameHeader, usize)> {
            let mut frames = Vec::new();
            let mut end = 0;
            while let Some(header) = self.bytes.get(end..).and_then(FrameHeader::parse) {
                end += header.frame_bytes();
                frames.extend((end <= self.bytes.len()).then_some((header, end)));
            }
            frames
        }

        fn receipts(&self) -> usize {
            let frames = self.frames().into_iter();
            frames
                .filter(|&(header, end)| self.bytes[end - header.frame_bytes()..end] == receipt())
                .count()
        }
    }

    struct Recorder {
        socket: DuplexStream,
        output: Arc<Mutex<Output>>,
    }

    impl AsyncWrite for Recorder {
        fn poll_write(
            mut self: Pin<&mut Self>,
            context: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            let written = ready!(Pin::new(&mut self.socket).poll_write(context, bytes))?;
            self.output.lock().bytes.extend_from_slice(&bytes[..written]);
            Poll::Ready(Ok(written))
        }

        fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            let Output { bytes, flushed_at } = &mut *self.output.lock();
            flushed_at.push(bytes.len());
            Poll::Ready(Ok(()))
        }

        fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }
    }

    /// The two ends of a connection that takes only a few bytes at a time from the server.
    struct NarrowLink {
        client: Box<dyn Socket>,
        server: Box<dyn Socket>,
        output: Arc<Mutex<Output>>,
    }

    impl NarrowLink {
        /// Each few bytes take `pause` to cross.
        fn new(pause: Duration) -> Self {
            let (client_writer, server_reader) = duplex(WIDE_BYTES);
            let (server_writer, mut entrance) = duplex(NARROW_BYTES);
            let (mut exit, client_reader) = duplex(WIDE_BYTES);
            tokio::spawn(async move {
                let mut bytes = [0; NARROW_BYTES];
                while let Ok(count @ 1..) = entrance.read(&mut bytes).await {
                    sleep(pause).await;
                    exit.write_all(&bytes[..count]).await.ok();
                }
            });
            let output = Arc::<Mutex<Output>>::default();
            let recorder = Recorder { socket: server_writer, output: output.clone() };
            let client = Box::new(join(client_reader, client_writer));
            Self { client, server: Box::new(join(server_reader, recorder)), output }
        }
    }

    async fn upload_slowly(upload: &mut SendStream<Bytes>, frames: usize) {
        for _ in 0..frames {
            sleep(UPLOAD_INTERVAL).await;
            upload.send_data(vec![0; DEFAULT_FRAME_BYTES].into(), MORE_FOLLOWS).unwrap();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn h2_flushes_only_where_a_receipt_may_go() {
        let NarrowLink { client, server, output } = NarrowLink::new(Duration::from_millis(1));
        let (response, mut upload) = begin_call(client).await;
        let (_body, mut responder) = accept_call(server).await;
        // An upload keeps waking the server while it is in the middle of its frames.
        tokio::spawn(async move {
            while upload.send_data(vec![0; 1000].into(), MORE_FOLLOWS).is_ok() {
                sleep(Duration::from_secs(1)).await;
            }
        });
        let two_frames = "x".repeat(DEFAULT_FRAME_BYTES * 3 / 2);
        let headers = Response::builder().header("long", &two_frames).body(()).unwrap();
        let mut download = responder.send_response(headers, MORE_FOLLOWS).unwrap();
        download.send_data("short".into(), MORE_FOLLOWS).unwrap();
        download.send_data(two_frames.into(), LAST).unwrap();
        chunks_of(response.await.unwrap().into_body()).await;

        let output = output.lock();
        let frames = output.frames();
        assert!(frames.iter().any(|(header, _)| header.kind == CONTINUATION));
        let is_within_headers = |header: &FrameHeader| {
            matches!(header.kind, HEADERS | CONTINUATION) && header.flags & END_HEADERS == 0
        };
        let complete = frames.iter().filter(|(header, _)| !is_within_headers(header));
        let gaps = Vec::from_iter(complete.map(|(_, end)| *end));
        assert_eq!(output.flushed_at.last(), gaps.last());
        for position in &output.flushed_at {
            assert!(gaps.contains(position), "a flush at byte {position}, and gaps at {gaps:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn h2_alone_is_silent_during_a_slow_upload() {
        let NarrowLink { client, server, output } = NarrowLink::new(Duration::ZERO);
        let (_response, mut upload) = begin_call(client).await;
        let _call = accept_call(server).await;
        sleep(UPLOAD_INTERVAL).await;
        let greeting_bytes = output.lock().bytes.len();
        upload_slowly(&mut upload, 20).await;
        assert_eq!(output.lock().bytes.len(), greeting_bytes);
    }

    #[tokio::test(start_paused = true)]
    async fn receipts_come_only_while_an_upload_does() {
        let NarrowLink { client, server, output } = NarrowLink::new(Duration::ZERO);
        let (_response, mut upload) = begin_call(client).await;
        let _call = accept_call(metered(server, &MemoryPool::unlimited())).await;
        upload_slowly(&mut upload, 20).await;
        sleep(100 * RECEIPT_INTERVAL).await;
        // Every second frame arrives more than an interval after the last receipt.
        assert_eq!(output.lock().receipts(), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn an_h2_client_reads_an_answer_whole_between_receipts() {
        // Each write waits so long that a receipt is due in the middle of every frame.
        let NarrowLink { client, server, output } = NarrowLink::new(2 * RECEIPT_INTERVAL);
        let (response, mut upload) = begin_call(client).await;
        let answer = Vec::from_iter((0..4).map(|byte| Bytes::from(vec![byte; 20])));
        let chunks = answer.clone();
        tokio::spawn(async move {
            let (_body, mut responder) =
                accept_call(metered(server, &MemoryPool::unlimited())).await;
            let mut download = responder.send_response(Response::new(()), MORE_FOLLOWS).unwrap();
            for chunk in chunks {
                sleep(Duration::from_secs(20)).await;
                download.send_data(chunk, MORE_FOLLOWS).unwrap();
            }
            download.send_trailers(http::HeaderMap::new()).unwrap();
            std::future::pending::<()>().await;
        });

        let read = async { chunks_of(response.await.unwrap().into_body()).await };
        tokio::select! {
            received = read => assert_eq!(received, answer),
            () = upload_slowly(&mut upload, 1000) => panic!("the answer did not end"),
        }
        assert!(output.lock().receipts() > answer.len());
    }
}
