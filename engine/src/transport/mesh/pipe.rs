//! A socket of the operating system as a data link's pipe.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::{Context, Poll};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::socket::Socket;
use crate::fork::CloseOnFork;
use crate::transport::LinkError;
use crate::transport::stream::{Pipe, Readiness};

#[cfg(not(target_vendor = "apple"))]
pub(super) const NO_SIGNAL: SendFlags = SendFlags::NOSIGNAL;
#[cfg(target_vendor = "apple")]
pub(super) const NO_SIGNAL: SendFlags = SendFlags::empty();

/// A connected socket, used by direct system calls so that polling it needs no runtime.
pub(super) struct SocketPipe {
    on_fork: Option<CloseOnFork>,
    /// The socket while it is not waited on. It must join the runtime of the waiting thread.
    plain: Option<OwnedFd>,
    /// Only its readiness is used, which is alike for any stream socket.
    watched: Option<TcpStream>,
    /// Whether the last read found nothing.
    is_drained: Cell<bool>,
}

impl SocketPipe {
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        let (on_fork, plain) = match socket {
            Socket::Local(on_fork, stream) => (on_fork, stream.into_std()?.into()),
            Socket::Tcp(on_fork, stream) => (on_fork, stream.into_std()?.into()),
            Socket::Simulated(_) => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(Self {
            on_fork: Some(on_fork),
            plain: Some(plain),
            watched: None,
            is_drained: Cell::new(false),
        })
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
        let socket = self.socket()?;
        // A read takes the socket's lock, so spinning on it would hold up the delivery that it awaits.
        let asked = &mut [PollFd::from_borrowed_fd(socket, PollFlags::IN)];
        if self.is_drained.get() && poll(asked, Some(&Timespec::default())) == Ok(0) {
            return Ok(0);
        }
        let len = moved(rustix::net::recv(socket, into, RecvFlags::empty()).map(|(len, _)| len))?;
        self.is_drained.set(len == 0);
        Ok(len)
    }

    fn wake_when(
        &mut self,
        readiness: Readiness,
        context: &mut Context<'_>,
    ) -> Result<(), LinkError> {
        if let Some(plain) = self.plain.take() {
            self.watched =
                Some(TcpStream::from_std(plain.into()).inspect_err(|_| self.on_fork = None)?);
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

    fn stop_watching(&mut self) {
        if let Some(watched) = self.watched.take() {
            // After an error the socket is closed, which the next use reports.
            self.plain =
                watched.into_std().inspect_err(|_| self.on_fork = None).ok().map(OwnedFd::from);
        }
    }
}
