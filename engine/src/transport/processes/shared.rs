//! Windows between processes. The socket that a window came over stays open as its doorbell, and
//! tells of the other end's death.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use memmap2::MmapRaw;
use tokio::io::{AsyncRead, ReadBuf};

use super::remote::Process;
use super::{Hello, socket};
use crate::transport::window::{
    Doorbell, Reach, WINDOW_BYTES, Window, WindowReceiver, WindowSender,
};
use crate::transport::{Connector, LinkError, LinkId, Receiver, Sender};

/// From here on, one copy by the kernel beats two through the window.
const OFFER_BYTES: usize = 64 << 10;

pub(super) struct Windows {
    pub(super) job: Arc<str>,
    /// This process, if peers may read it.
    pub(super) readable: Option<Process>,
}

impl Connector for Windows {
    fn connect(&self, peer: usize, link: LinkId) -> Result<Box<dyn Sender>, LinkError> {
        let memory = shareable_memory()?;
        rustix::fs::ftruncate(&memory, WINDOW_BYTES as u64).map_err(io::Error::from)?;
        let window = Window::new(MmapRaw::map_raw(&memory)?)?;
        let hello = Hello::Data(link, self.readable);
        let stream = socket::connect(&self.job, peer, &hello, Some(memory.as_fd()))?;
        let offer_bytes = self.readable.map_or(usize::MAX, |_| OFFER_BYTES);
        let doorbell = SocketBell::new(stream.into_std()?);
        Ok(Box::new(WindowSender::new(window, doorbell, offer_bytes, false)))
    }
}

pub(super) fn receiver(
    stream: UnixStream,
    memory: &OwnedFd,
    readable: Option<Process>,
) -> io::Result<Box<dyn Receiver>> {
    let window = Window::new(MmapRaw::map_raw(memory)?)?;
    let reach = readable.map_or(Reach::Nowhere, |process| Reach::Remote(Box::new(process)));
    Ok(Box::new(WindowReceiver::new(window, SocketBell::new(stream), reach)))
}

/// It has no name, so nothing is left behind and the limits of `/dev/shm` do not apply.
#[cfg(target_os = "linux")]
fn shareable_memory() -> io::Result<OwnedFd> {
    Ok(rustix::fs::memfd_create("rankwise", rustix::fs::MemfdFlags::CLOEXEC)?)
}

#[cfg(not(target_os = "linux"))]
fn shareable_memory() -> io::Result<OwnedFd> {
    Ok(tempfile::tempfile()?.into())
}

struct SocketBell {
    /// The socket until it is first listened to. It must join the runtime of the listening thread.
    plain: Option<UnixStream>,
    watched: Option<tokio::net::UnixStream>,
    is_dead: bool,
}

impl SocketBell {
    fn new(stream: UnixStream) -> Self {
        Self { plain: Some(stream), watched: None, is_dead: false }
    }
}

impl Doorbell for SocketBell {
    fn ring(&self) {
        let plain = self.plain.as_ref().map(AsFd::as_fd);
        if let Some(socket) = plain.or(self.watched.as_ref().map(AsFd::as_fd)) {
            // A full socket has been rung already, and a closed one has nobody to wake.
            let _ = rustix::net::send(socket, &[0], socket::NO_SIGNAL);
        }
    }

    fn listen(&mut self, context: &mut Context<'_>) -> Result<(), LinkError> {
        if let Some(plain) = self.plain.take() {
            self.watched = Some(tokio::net::UnixStream::from_std(plain)?);
        }
        while let Some(watched) = self.watched.as_mut().filter(|_| !self.is_dead) {
            let mut space = [0; 64];
            let mut rings = ReadBuf::new(&mut space);
            let Poll::Ready(read) = Pin::new(watched).poll_read(context, &mut rings) else { break };
            self.is_dead = read.is_err() || rings.filled().is_empty();
        }
        Ok(())
    }

    fn is_dead(&self) -> bool {
        self.is_dead
    }
}
