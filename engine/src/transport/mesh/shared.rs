//! Windows between processes. The receiver makes one and passes it over the link's socket, which
//! stays open as its doorbell and tells of the other end's death.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::Context;

use memmap2::MmapRaw;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::pipe::{NO_SIGNAL, SocketPipe};
use super::remote::{Process, Remote};
use super::socket::Socket;
use crate::buffer::shared::{SharedMemory, file_in_memory};
use crate::transport::stream::{Pipe, Readiness};
use crate::transport::window::{
    Doorbell, Reach, WINDOW_BYTES, Window, WindowReceiver, WindowSender,
};
use crate::transport::{LinkError, Receiver, Sender};

/// From here on, the kernel copies a message once instead of the window twice.
const OFFER_BYTES: usize = 64 << 10;

pub(super) fn new_window() -> io::Result<(Window, OwnedFd)> {
    let memory = OwnedFd::from(file_in_memory()?);
    rustix::fs::ftruncate(&memory, WINDOW_BYTES as u64)?;
    Ok((Window::new(MmapRaw::map_raw(&memory)?)?, memory))
}

fn local(socket: &Socket) -> io::Result<&UnixStream> {
    let Socket::Local(_, stream) = socket else {
        return Err(io::Error::other("a window came by TCP"));
    };
    Ok(stream)
}

/// `readable` is the sending process, if its offers can be read.
pub(super) async fn receiver(
    socket: Socket,
    readable: Option<Process>,
) -> io::Result<Box<dyn Receiver>> {
    let ((window, memory), stream) = (new_window()?, local(&socket)?);
    let pass = || {
        let (mut space, passed) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [memory.as_fd()]);
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&passed));
        Ok(sendmsg(stream, &[IoSlice::new(&[0])], &mut attached, NO_SIGNAL)?)
    };
    stream.async_io(Interest::WRITABLE, pass).await?;
    let reach =
        readable.map_or(Reach::Nowhere, |process| Reach::Remote(Box::new(Remote::new(process))));
    Ok(Box::new(WindowReceiver::new(window, SocketBell::new(socket)?, reach)))
}

pub(super) async fn sender(
    socket: Socket,
    may_offer: bool,
    shared: Arc<SharedMemory>,
) -> io::Result<Box<dyn Sender>> {
    #[cfg(target_os = "linux")]
    const FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    const FLAGS: RecvFlags = RecvFlags::empty();

    let stream = local(&socket)?;
    let take = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        if recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut attached, FLAGS)?.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let memory = attached.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        // The kernel drops a descriptor that this process has no room for.
        memory.ok_or(rustix::io::Errno::MFILE.into())
    };
    let memory = stream.async_io(Interest::READABLE, take).await?;
    let window = Window::new(MmapRaw::map_raw(&memory)?)?;
    let offer_bytes = if may_offer { OFFER_BYTES } else { usize::MAX };
    Ok(Box::new(WindowSender::new(window, SocketBell::new(socket)?, offer_bytes, Some(shared))))
}

struct SocketBell {
    pipe: SocketPipe,
    is_dead: bool,
}

impl SocketBell {
    fn new(socket: Socket) -> io::Result<Self> {
        Ok(Self { pipe: SocketPipe::new(socket)?, is_dead: false })
    }
}

impl Doorbell for SocketBell {
    fn ring(&self) {
        // A full socket has been rung already, and a closed one has nobody to wake.
        let _ = self.pipe.write(&[IoSlice::new(&[0])]);
    }

    fn listen(&mut self, context: &mut Context<'_>) -> Result<(), LinkError> {
        self.pipe.wake_when(Readiness::Readable, context)?;
        // The end of the connection shows only behind the rings.
        let mut rings = [0; 64];
        let mut reads = std::iter::repeat_with(|| self.pipe.read(&mut rings));
        self.is_dead |= reads.find(|read| !matches!(read, Ok(1..))) != Some(Ok(0));
        Ok(())
    }

    fn is_dead(&self) -> bool {
        self.is_dead
    }
}
