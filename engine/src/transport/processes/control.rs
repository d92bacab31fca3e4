//! Outgoing control links, each opened when its first message is sent.

use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_util::StreamExt;
use futures_util::future::{Either, LocalBoxFuture, join_all, select};
use tokio::io::AsyncReadExt;
use tokio::task::JoinHandle;

use super::{Hello, socket};
use crate::transport::{Control, ControlEvent};

/// How long a closing rank waits for a stopped peer to take its last messages.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct Outbound {
    job: Arc<str>,
    rank: usize,
    events: UnboundedSender<ControlEvent>,
    links: BTreeMap<usize, (UnboundedSender<Vec<u8>>, JoinHandle<()>)>,
}

impl Outbound {
    pub(super) fn new(job: Arc<str>, rank: usize, events: UnboundedSender<ControlEvent>) -> Self {
        Self { job, rank, events, links: BTreeMap::new() }
    }
}

impl Control for Outbound {
    fn send(&mut self, peer: usize, message: Vec<u8>) {
        let (queue, _) = self.links.entry(peer).or_insert_with(|| {
            let (queue, messages) = unbounded();
            let (job, rank, events) = (self.job.clone(), self.rank, self.events.clone());
            let task = tokio::task::spawn_local(async move {
                if let Err(error) = deliver(&job, rank, peer, messages).await {
                    tracing::debug!(peer, %error, "a control link ended");
                    let _ = events.unbounded_send(ControlEvent::Gone(peer));
                }
            });
            (queue, task)
        });
        if queue.unbounded_send(message).is_err() {
            let _ = self.events.unbounded_send(ControlEvent::Gone(peer));
        }
    }

    fn close(self: Box<Self>) -> LocalBoxFuture<'static, ()> {
        let tasks = join_all(self.links.into_values().map(|(_, task)| task));
        Box::pin(async move {
            let _ = tokio::time::timeout(FLUSH_LIMIT, tasks).await;
        })
    }
}

/// Writes messages until there are no more, or fails when the peer is gone.
async fn deliver(
    job: &str,
    rank: usize,
    peer: usize,
    mut messages: UnboundedReceiver<Vec<u8>>,
) -> io::Result<()> {
    let mut stream = socket::connect(job, peer, &Hello::Control(rank), None)?;
    loop {
        // The peer never writes, so reading ends only with the peer.
        let message = match select(messages.next(), pin!(stream.read_u8())).await {
            Either::Left((Some(message), _)) => message,
            Either::Left((None, _)) => return Ok(()),
            Either::Right(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
        };
        socket::write_frame(&mut stream, &message).await?;
    }
}
