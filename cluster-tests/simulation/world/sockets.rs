//! The sockets of one process, which its kernel closes when it dies.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use turmoil_net::shim::tokio::net::TcpStream;

pub async fn connect(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    tokio::time::timeout(timeout, TcpStream::connect(address)).await?
}

type Shared = Mutex<Option<TcpStream>>;

#[derive(Default)]
pub struct OpenSockets(Mutex<Vec<Weak<Shared>>>);

impl OpenSockets {
    pub fn adopt(&self, stream: TcpStream) -> Socket {
        let socket = Arc::new(Mutex::new(Some(stream)));
        let mut open = self.0.lock();
        open.retain(|socket| socket.strong_count() > 0);
        open.push(Arc::downgrade(&socket));
        Socket(socket)
    }

    pub fn close_all(&self) {
        self.0.lock().iter().filter_map(Weak::upgrade).for_each(|socket| *socket.lock() = None);
    }
}

pub struct Socket(Arc<Shared>);

impl Socket {
    fn with<T>(&self, call: impl FnOnce(Pin<&mut TcpStream>) -> T) -> T {
        call(Pin::new(self.0.lock().as_mut().expect("a dead process makes no calls")))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.with(|stream| stream.poll_read(context, buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.with(|stream| stream.poll_write(context, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with(|stream| stream.poll_flush(context))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.with(|stream| stream.poll_shutdown(context))
    }
}
