//! Simulated sockets, in the shapes that the transport expects of real ones.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Node;
use super::sockets::{End, EndId};
use crate::transport::LinkError;
use crate::transport::stream::{Pipe, Readiness};

pub(crate) struct Listener {
    node: Node,
    port: u16,
}

impl Listener {
    pub(crate) fn bind(node: &Node, port: u16) -> io::Result<Self> {
        let port = node.world.with_sockets(|sockets, _| sockets.listen(node.rank, port))?;
        Ok(Self { node: node.clone(), port })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        SocketAddr::new(Node::ip_of(self.node.rank), self.port)
    }

    pub(crate) fn poll_accept(&self, context: &Context<'_>) -> Poll<Stream> {
        let accepted = self.node.world.with_sockets(|sockets, _| {
            let backlog = sockets.listeners.get_mut(&(self.node.rank, self.port))?;
            backlog.waker = Some(context.waker().clone());
            let id = backlog.ends.pop_front()?;
            Some((id, sockets.ends.get(&id)?.ranks[1]))
        });
        let stream = |(id, peer)| Poll::Ready(Stream { node: self.node.clone(), id, peer });
        accepted.map_or(Poll::Pending, stream)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Self { node, port } = self;
        node.world.with_sockets(|sockets, time| sockets.stop_listening(time, node.rank, *port));
    }
}

pub(crate) struct Stream {
    node: Node,
    id: EndId,
    peer: usize,
}

impl Stream {
    pub(crate) async fn connect(node: &Node, address: SocketAddr) -> io::Result<Self> {
        let peer = node.rank_at(address.ip()).ok_or(io::ErrorKind::HostUnreachable)?;
        let ranks = [node.rank, peer];
        let id = node.world.with_sockets(|sockets, time| sockets.dial(time, ranks, address.port()));
        let stream = Self { node: node.clone(), id, peer };
        let answered = poll_fn(|context| {
            let answer = stream.with_end(|end| {
                end.reader = Some(context.waker().clone());
                (end.is_accepted || end.peer_has_closed).then_some(end.is_accepted)
            });
            answer.unwrap_or(Some(false)).map_or(Poll::Pending, Poll::Ready)
        });
        if answered.await { Ok(stream) } else { Err(io::ErrorKind::ConnectionRefused.into()) }
    }

    /// Its own address, and its peer's.
    pub(crate) fn ips(&self) -> [std::net::IpAddr; 2] {
        [self.node.rank, self.peer].map(Node::ip_of)
    }

    pub(crate) fn count_as_control_link(&self) {
        self.node.world.with_sockets(|sockets, _| {
            [self.node.rank, self.peer]
                .into_iter()
                .for_each(|rank| sockets.control_links[rank] += 1)
        });
    }

    fn with_end<R>(&self, act: impl FnOnce(&mut End) -> R) -> Option<R> {
        self.node.world.with_sockets(|sockets, _| sockets.ends.get_mut(&self.id).map(act))
    }

    fn register(&self, readiness: Readiness, context: &Context<'_>) {
        let waker = Some(context.waker().clone());
        self.with_end(|end| match readiness {
            Readiness::Readable => end.reader = waker,
            Readiness::Writable => end.writer = waker,
        });
    }

    fn put(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.node.world.with_sockets(|sockets, time| sockets.write(time, self.id, parts))
    }

    fn take(&self, into: &mut [u8]) -> Option<usize> {
        self.node.world.with_sockets(|sockets, _| sockets.read(self.id, into))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.node.world.with_sockets(|sockets, time| sockets.close(time, self.id));
    }
}

impl Pipe for Stream {
    fn write(&self, parts: &[IoSlice<'_>]) -> Result<usize, LinkError> {
        self.with_end(|end| end.carries_data = true);
        Ok(self.put(parts)?)
    }

    fn read(&self, into: &mut [u8]) -> Result<usize, LinkError> {
        self.take(into).ok_or(LinkError::Closed)
    }

    fn wake_when(
        &mut self,
        readiness: Readiness,
        context: &mut Context<'_>,
    ) -> Result<(), LinkError> {
        self.register(readiness, context);
        Ok(())
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self.take(buffer.initialize_unfilled()) {
            Some(0) if buffer.remaining() > 0 => {
                self.register(Readiness::Readable, context);
                return Poll::Pending;
            }
            len => buffer.advance(len.unwrap_or(0)),
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.put(&[IoSlice::new(bytes)]) {
            Ok(0) if !bytes.is_empty() => {
                self.register(Readiness::Writable, context);
                Poll::Pending
            }
            outcome => Poll::Ready(outcome),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.node.world.with_sockets(|sockets, time| sockets.close(time, self.id));
        Poll::Ready(Ok(()))
    }
}
