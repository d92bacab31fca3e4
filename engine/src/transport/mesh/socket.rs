//! Stream sockets of either family. Local ones admit only this user.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio_util::either::Either;

use crate::transport::LinkError;
use crate::transport::stream::{Pipe, Readiness};

pub(super) type Socket = Either<UnixStream, TcpStream>;

/// An abstract name, so that nothing is left behind.
#[cfg(target_os = "linux")]
fn local_path(name: u64) -> std::path::PathBuf {
    format!("\0rankwise-{name:016x}").into()
}

#[cfg(not(target_os = "linux"))]
fn local_path(name: u64) -> std::path::PathBuf {
    std::env::temp_dir().join(format!("rankwise-{name:016x}"))
}

pub(super) enum Listener {
    Local(UnixListener),
    Tcp(TcpListener),
}

impl Listener {
    pub(super) fn local(name: u64) -> io::Result<Self> {
        UnixListener::bind(local_path(name)).map(Self::Local)
    }

    pub(super) fn tcp(address: SocketAddr) -> io::Result<Self> {
        let socket = match address {
            SocketAddr::V4(_) => tokio::net::TcpSocket::new_v4()?,
            SocketAddr::V6(_) => tokio::net::TcpSocket::new_v6()?,
        };
        if address.is_ipv6() {
            rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
        }
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        // All ranks may dial at once. The system caps this at its own limit.
        socket.listen(1 << 16).map(Self::Tcp)
    }

    pub(super) fn tcp_address(&self) -> Option<SocketAddr> {
        let Self::Tcp(listener) = self else { return None };
        listener.local_addr().ok()
    }

    pub(super) fn poll_accept(&self, context: &mut Context<'_>) -> Poll<io::Result<Socket>> {
        Poll::Ready(match self {
            Self::Local(listener) => {
                ready!(listener.poll_accept(context)).and_then(|(s, _)| local(s))
            }
            Self::Tcp(listener) => ready!(listener.poll_accept(context)).and_then(|(s, _)| tcp(s)),
        })
    }
}

fn local(stream: UnixStream) -> io::Result<Socket> {
    if stream.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "the socket is another user's",
        ));
    }
    Ok(Either::Left(stream))
}

fn tcp(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    Ok(Either::Right(stream))
}

pub(super) async fn connect_local(name: u64) -> io::Result<Socket> {
    local(UnixStream::connect(local_path(name)).await?)
}

pub(super) async fn connect_tcp(address: impl tokio::net::ToSocketAddrs) -> io::Result<Socket> {
    let stream = TcpStream::connect(address).await?;
    // Dialing a free port of one's own machine over and over can pick that very port to dial from.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    tcp(stream)
}

/// Has the system end a silent connection about ten seconds after its other host has vanished.
pub(super) fn keep_alive(socket: &Socket) -> io::Result<()> {
    use rustix::net::sockopt;
    let Either::Right(stream) = socket else { return Ok(()) };
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(5))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(1))?;
    Ok(sockopt::set_tcp_keepcnt(stream, 5)?)
}

pub(super) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

#[cfg(not(target_vendor = "apple"))]
pub(super) const NO_SIGNAL: SendFlags = SendFlags::NOSIGNAL;
#[cfg(target_vendor = "apple")]
pub(super) const NO_SIGNAL: SendFlags = SendFlags::empty();

/// A connected socket, used by direct system calls so that polling it needs no runtime.
pub(super) struct SocketPipe {
    /// The socket until it is first waited on. It must join the runtime of the waiting thread.
    plain: Option<OwnedFd>,
    /// Only its readiness is used, which is alike for any stream socket.
    watched: Option<TcpStream>,
}

impl SocketPipe {
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        let plain = match socket {
            Either::Left(stream) => stream.into_std()?.into(),
            Either::Right(stream) => stream.into_std()?.into(),
        };
        Ok(Self { plain: Some(plain), watched: None })
    }

    fn socket(&self) -> Result<BorrowedFd<'_>, LinkError> {
        let plain = self.plain.as_ref().map(AsFd::as_fd);
        plain.or(self.watched.as_ref().map(AsFd::as_fd)).ok_or(LinkError::Closed)
    }
}

fn moved(outcome: rustix::io::Result<usize>) -> Result<usize, LinkError> {
    match outcome {
        Ok(0) => Err(LinkError::Closed),
        Ok(bytes) => Ok(bytes),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        Err(error) => Err(io::Error::from(error).into()),
    }
}

impl Pipe for SocketPipe {
    fn write(&self, parts: &[io::IoSlice<'_>]) -> Result<usize, LinkError> {
        moved(rustix::net::sendmsg(
            self.socket()?,
            parts,
            &mut SendAncillaryBuffer::default(),
            NO_SIGNAL,
        ))
    }

    fn read(&self, into: &mut [u8]) -> Result<usize, LinkError> {
        moved(rustix::net::recv(self.socket()?, into, RecvFlags::empty()).map(|(bytes, _)| bytes))
    }

    fn wake_when(
        &mut self,
        readiness: Readiness,
        context: &mut Context<'_>,
    ) -> Result<(), LinkError> {
        if let Some(plain) = self.plain.take() {
            self.watched = Some(TcpStream::from_std(plain.into())?);
        }
        let watched = self.watched.as_ref().ok_or(LinkError::Closed)?;
        let is_read = readiness == Readiness::Readable;
        // tokio has not seen our own calls, so what it knows may be stale. The caller tries again.
        let interest = if is_read { Interest::READABLE } else { Interest::WRITABLE };
        let _ = watched.try_io(interest, || Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        let polled = if is_read {
            watched.poll_read_ready(context)
        } else {
            watched.poll_write_ready(context)
        };
        match polled {
            Poll::Pending => Ok(()),
            // Only the end of the connection outlasts the clearing, and that next try finds it.
            Poll::Ready(outcome) => Ok(outcome?),
        }
    }
}
