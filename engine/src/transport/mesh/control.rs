//! Outgoing control links, each opened when it has a message to carry.

use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_util::StreamExt;
use futures_util::future::{Either, LocalBoxFuture, join_all, select};
use tokio::io::AsyncReadExt;

use super::directory::{Directory, Purpose};
use super::frame;
use super::socket::{Socket, is_out_of_descriptors};
use super::task::Task;
use crate::error;
use crate::transport::{Control, ControlEvent};

/// How long a closing rank waits for a silent peer to take its last messages.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Outbound {
    directory: Arc<Directory>,
    events: UnboundedSender<ControlEvent>,
    links: BTreeMap<usize, (UnboundedSender<Vec<u8>>, Task)>,
    /// The task that holds this rank's listeners and incoming control links.
    serving: Task,
}

impl Outbound {
    pub(super) fn new(
        directory: Arc<Directory>,
        events: UnboundedSender<ControlEvent>,
        serving: Task,
    ) -> Self {
        Self { directory, events, links: BTreeMap::new(), serving }
    }
}

impl Control for Outbound {
    fn send(&mut self, peer: usize, message: Vec<u8>) {
        if let Some((queue, _)) = self.links.get(&peer).filter(|(queue, _)| !queue.is_closed()) {
            let _ = queue.unbounded_send(message);
            return;
        }
        let (queue, messages) = unbounded();
        let _ = queue.unbounded_send(message);
        let (directory, events) = (self.directory.clone(), self.events.clone());
        let task = self.directory.spawner.spawn(async move {
            let Err(error) = deliver(&directory, peer, messages).await else { return };
            tracing::debug!(peer, %error, "a control link ended");
            let _ = events.unbounded_send(match is_out_of_descriptors(&error) {
                true => {
                    ControlEvent::Broken(error::system(format!("connect to rank {peer}"), error))
                }
                false => ControlEvent::Gone(peer, directory.departure(peer, &error)),
            });
        });
        self.links.insert(peer, (queue, task));
    }

    fn close(self: Box<Self>) -> LocalBoxFuture<'static, ()> {
        let Self { links, mut serving, directory, .. } = *self;
        let mut tasks: Vec<_> = links.into_values().map(|(_, task)| task).collect();
        Box::pin(async move {
            let (machine, flushed) = (&directory.machine, tasks.iter_mut().map(Task::ended));
            let _ = machine.before(machine.after(FLUSH_LIMIT), join_all(flushed)).await;
            drop(tasks);
            serving.abort();
            // Its ports are free once it has ended.
            serving.ended().await;
        })
    }
}

/// Writes messages until there are no more, or fails when the peer is gone.
async fn deliver(
    directory: &Directory,
    peer: usize,
    mut messages: UnboundedReceiver<Vec<u8>>,
) -> io::Result<()> {
    let mut socket =
        directory.dial(peer, &Purpose::Control(directory.rank), directory.shares_memory).await?;
    if let Socket::Simulated(stream) = &socket {
        stream.count_as_control_link();
    }
    loop {
        // The peer never writes, so reading ends only with the peer.
        let message = match select(messages.next(), pin!(socket.read_u8())).await {
            Either::Left((Some(message), _)) => message,
            Either::Left((None, _)) => return Ok(()),
            Either::Right(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
        };
        frame::write_bytes(&mut socket, &message).await?;
    }
}
