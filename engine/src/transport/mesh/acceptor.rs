//! Accepts connections, and lets through only those that hold the key.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::frame;
use super::handshake::{self, Key, Refusal};
use super::socket::{Listener, Socket, is_out_of_descriptors};
use crate::machine::Machine;

/// The most connections that may be in their handshake. The oldest makes way for a new one, so
/// silent strangers hold few descriptors and keep nobody out. A real rank dials again.
const MAX_WAITING: usize = 128;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
/// A shortage of descriptors may pass, so it is retried this often, this far apart.
pub(super) const SHORTAGE_RETRIES: (u32, Duration) = (10, Duration::from_millis(100));

/// The first message of a connection.
pub(super) trait First: DeserializeOwned + Send + 'static {
    /// The number of the acceptor's key that its sender must have proven.
    fn key(&self) -> usize {
        0
    }
}

pub(super) struct Acceptor<T> {
    machine: Machine,
    listeners: Vec<Listener>,
    keys: Arc<[Key]>,
    waiting: VecDeque<BoxFuture<'static, Result<(T, Socket), Refusal>>>,
}

impl<T: First> Acceptor<T> {
    pub(super) fn new(machine: &Machine, listeners: Vec<Listener>, keys: Arc<[Key]>) -> Self {
        Self { machine: machine.clone(), listeners, keys, waiting: VecDeque::new() }
    }

    /// It fails only when this process has no descriptor left for a connection.
    pub(super) async fn next(&mut self) -> io::Result<(T, Socket)> {
        let (mut retries, pause) = SHORTAGE_RETRIES;
        loop {
            match poll_fn(|context| self.poll_next(context)).await {
                Err(_) if retries > 0 => retries -= 1,
                outcome => return outcome,
            }
            self.machine.sleep(pause).await;
        }
    }

    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<io::Result<(T, Socket)>> {
        // Those already here go first, and few are taken at a time, so a flood cannot push out a
        // handshake before it has had a turn.
        let mut index = 0;
        while let Some(handshake) = self.waiting.get_mut(index) {
            let Poll::Ready(outcome) = handshake.poll_unpin(context) else {
                index += 1;
                continue;
            };
            self.waiting.remove(index);
            match outcome {
                Ok(admitted) => return Poll::Ready(Ok(admitted)),
                Err(refusal) => tracing::debug!(%refusal, "turned a connection away"),
            }
        }
        for listener in &self.listeners {
            let Poll::Ready(accepted) = listener.poll_accept(context) else { continue };
            context.waker().wake_by_ref();
            match accepted {
                Ok(socket) => {
                    self.waiting.push_back(admit(self.machine.clone(), socket, self.keys.clone()))
                }
                Err(error) if !is_out_of_descriptors(&error) => {
                    tracing::debug!(%error, "accept failed")
                }
                Err(error) if self.waiting.is_empty() => return Poll::Ready(Err(error)),
                Err(_) => drop(self.waiting.pop_front()),
            }
            if self.waiting.len() > MAX_WAITING {
                self.waiting.pop_front();
            }
        }
        Poll::Pending
    }
}

/// The dialer's last step, after the handshake. Until it has ended, the acceptor may still drop the
/// connection.
pub(super) async fn enter(socket: &mut Socket, first: &impl serde::Serialize) -> io::Result<()> {
    frame::write(socket, first).await?;
    socket.read_u8().await.map(drop)
}

fn admit<T: First>(
    machine: Machine,
    mut socket: Socket,
    keys: Arc<[Key]>,
) -> BoxFuture<'static, Result<(T, Socket), Refusal>> {
    let steps = async move {
        let key = handshake::accept(&mut socket, &keys).await?;
        let first: T = frame::read(&mut socket).await?;
        if first.key() != key {
            return Err(Refusal::OtherKey);
        }
        socket.write_u8(0).await?;
        Ok((first, socket))
    };
    async move { machine.before(machine.after(HANDSHAKE_LIMIT), steps).await? }.boxed()
}
