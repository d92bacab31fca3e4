//! Local sockets that admit only this user, and the frames on them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

use super::Hello;

/// Far more than any control message needs.
const MAX_FRAME_BYTES: usize = 64 << 20;

/// An abstract name, so that nothing is left behind.
#[cfg(target_os = "linux")]
fn address(job: &str, rank: usize) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("rankwise-{job}-{rank}").as_bytes())?)
}

#[cfg(not(target_os = "linux"))]
fn address(job: &str, rank: usize) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new(std::env::temp_dir().join(format!("rankwise-{job}-{rank}")))?)
}

fn new_socket() -> io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    let flags = rustix::net::SocketFlags::CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    let flags = rustix::net::SocketFlags::empty();
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    Ok(socket)
}

pub(super) fn listen(job: &str, rank: usize) -> io::Result<UnixListener> {
    let socket = new_socket()?;
    rustix::net::bind(&socket, &address(job, rank)?)?;
    // The system caps the backlog at its own limit.
    rustix::net::listen(&socket, i32::MAX)?;
    UnixListener::from_std(socket.into())
}

/// Connects and says hello, with `memory` attached. Neither step waits for the peer.
pub(super) fn connect(
    job: &str,
    rank: usize,
    hello: &Hello,
    memory: Option<BorrowedFd<'_>>,
) -> io::Result<UnixStream> {
    let socket = new_socket()?;
    rustix::net::connect(&socket, &address(job, rank)?)?;
    let stream = UnixStream::from_std(socket.into())?;
    check_user(&stream)?;

    let frame = frame(&encode(hello)?);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if memory.is_some() {
        attached.push(SendAncillaryMessage::ScmRights(memory.as_slice()));
    }
    let sent = rustix::net::sendmsg(&stream, &[IoSlice::new(&frame)], &mut attached, NO_SIGNAL)?;
    if sent < frame.len() {
        return Err(io::Error::other("a hello did not fit in the socket's buffer"));
    }
    Ok(stream)
}

#[cfg(not(target_vendor = "apple"))]
pub(super) const NO_SIGNAL: SendFlags = SendFlags::NOSIGNAL;
#[cfg(target_vendor = "apple")]
pub(super) const NO_SIGNAL: SendFlags = SendFlags::empty();

fn check_user(stream: &UnixStream) -> io::Result<()> {
    if stream.peer_cred()?.uid() == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::PermissionDenied, "the socket belongs to another user"))
}

pub(super) async fn receive_hello(stream: &mut UnixStream) -> io::Result<(Hello, Option<OwnedFd>)> {
    #[cfg(target_os = "linux")]
    const FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    const FLAGS: RecvFlags = RecvFlags::empty();

    check_user(stream)?;
    let mut length = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let receive = || {
        let buffers = &mut [IoSliceMut::new(&mut length)];
        Ok(rustix::net::recvmsg(stream.as_fd(), buffers, &mut attached, FLAGS)?.bytes)
    };
    let received = stream.async_io(Interest::READABLE, receive).await?;
    let memory = attached.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    stream.read_exact(&mut length[received..]).await?;
    Ok((decode(&read_body(stream, u32::from_le_bytes(length)).await?)?, memory))
}

fn frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

pub(super) async fn write_frame(stream: &mut UnixStream, body: &[u8]) -> io::Result<()> {
    stream.write_all(&frame(body)).await
}

pub(super) async fn read_frame(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let length = stream.read_u32_le().await?;
    read_body(stream, length).await
}

async fn read_body(stream: &mut UnixStream, length: u32) -> io::Result<Vec<u8>> {
    if length as usize > MAX_FRAME_BYTES {
        return Err(io::Error::other(format!("a frame of {length} bytes is too large")));
    }
    let mut body = vec![0; length as usize];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

pub(super) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    rmp_serde::to_vec(message).map_err(io::Error::other)
}

pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    rmp_serde::from_slice(body).map_err(io::Error::other)
}
