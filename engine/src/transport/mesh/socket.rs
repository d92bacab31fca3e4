//! Stream sockets of any family. Local ones admit only this user.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::io::Errno;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use super::local_name;
use crate::fork::CloseOnFork;
use crate::machine::Machine;
use crate::sim;

pub(super) enum Socket {
    Local(CloseOnFork, UnixStream),
    Tcp(CloseOnFork, TcpStream),
    Simulated(sim::Stream),
}

trait Duplex: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

impl Socket {
    fn stream(self: Pin<&mut Self>) -> Pin<&mut dyn Duplex> {
        match self.get_mut() {
            Self::Local(_, stream) => Pin::new(stream),
            Self::Tcp(_, stream) => Pin::new(stream),
            Self::Simulated(stream) => Pin::new(stream),
        }
    }

    /// Its own address and its peer's, unless it is local.
    pub(super) fn ips(&self) -> io::Result<Option<[IpAddr; 2]>> {
        Ok(match self {
            Self::Local(..) => None,
            Self::Tcp(_, stream) => Some([stream.local_addr()?.ip(), stream.peer_addr()?.ip()]),
            Self::Simulated(stream) => Some(stream.ips()),
        })
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream().poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream().poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(context)
    }
}

#[expect(dead_code, reason = "a `CloseOnFork` and an `Unlink` only need to be held")]
pub(super) enum Listener {
    Local(CloseOnFork, UnixListener, local_name::Unlink),
    Tcp(CloseOnFork, TcpListener),
    Simulated(sim::Listener),
}

impl Listener {
    pub(super) fn local(name: u64) -> io::Result<Self> {
        let (listener, unlink) = local_name::bind(local_name::path(name))?;
        Ok(Self::Local(CloseOnFork::new(&listener), listener, unlink))
    }

    pub(super) fn tcp(machine: &Machine, address: SocketAddr) -> io::Result<Self> {
        if let Machine::Simulated(node) = machine {
            return sim::Listener::bind(node, address.port()).map(Self::Simulated);
        }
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
        socket.listen(1 << 16).map(|it| Self::Tcp(CloseOnFork::new(&it), it))
    }

    pub(super) fn tcp_address(&self) -> Option<SocketAddr> {
        match self {
            Self::Local(..) => None,
            Self::Tcp(_, listener) => listener.local_addr().ok(),
            Self::Simulated(listener) => Some(listener.address()),
        }
    }

    pub(super) fn poll_accept(&self, context: &mut Context<'_>) -> Poll<io::Result<Socket>> {
        Poll::Ready(match self {
            Self::Local(_, listener, _) => {
                ready!(listener.poll_accept(context)).and_then(|(s, _)| local(s))
            }
            Self::Tcp(_, listener) => {
                ready!(listener.poll_accept(context)).and_then(|(s, _)| tcp(s))
            }
            Self::Simulated(listener) => {
                Ok(Socket::Simulated(ready!(listener.poll_accept(context))))
            }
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
    Ok(Socket::Local(CloseOnFork::new(&stream), stream))
}

fn tcp(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    // Firewalls and NAT forget idle connections. Finding a dead one is left to the heartbeats and the groups, so
    // the system gives up as late as it can.
    probe_when_idle(&stream, [Duration::from_secs(15); 2], 127)?;
    Ok(Socket::Tcp(CloseOnFork::new(&stream), stream))
}

pub(super) async fn connect_local(name: u64) -> io::Result<Socket> {
    local(UnixStream::connect(local_name::path(name)).await?)
}

/// An IP address needs no resolver, and is all that a simulation uses.
pub(super) async fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse() {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    // On tokio's own blocking threads, a resolver that stalls would hold up the end of the session.
    let (name, (answer, answered)) = ((host.to_owned(), port), futures_channel::oneshot::channel());
    let look_up = move || drop(answer.send(std::net::ToSocketAddrs::to_socket_addrs(&name)));
    std::thread::Builder::new().name("rankwise-resolve".to_owned()).spawn(look_up)?;
    Ok(answered.await.map_err(io::Error::other)??.collect())
}

/// Tries each of the host's addresses.
pub(super) async fn connect_tcp(machine: &Machine, host: &str, port: u16) -> io::Result<Socket> {
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for address in resolve(host, port).await? {
        outcome = connect_to(machine, address).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

pub(super) async fn connect_to(machine: &Machine, address: SocketAddr) -> io::Result<Socket> {
    if let Machine::Simulated(node) = machine {
        return sim::Stream::connect(node, address).await.map(Socket::Simulated);
    }
    let stream = TcpStream::connect(address).await?;
    // Dialing a free port of one's own machine over and over can pick that very port to dial from.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    tcp(stream)
}

/// Has the system end a silent connection about ten seconds after its other host has vanished.
pub(super) fn keep_alive(socket: &Socket) -> io::Result<()> {
    let Socket::Tcp(_, stream) = socket else { return Ok(()) };
    probe_when_idle(stream, [5, 1].map(Duration::from_secs), 5)
}

fn probe_when_idle(
    stream: &TcpStream,
    [idle, interval]: [Duration; 2],
    probes: u32,
) -> io::Result<()> {
    use rustix::net::sockopt;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, idle)?;
    sockopt::set_tcp_keepintvl(stream, interval)?;
    Ok(sockopt::set_tcp_keepcnt(stream, probes)?)
}

pub(super) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}
