//! Opens data links, and serves the connections that peers open. Both run on the control thread.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_channel::mpsc::UnboundedSender;
use futures_channel::oneshot;
use futures_util::FutureExt;

use super::acceptor::Acceptor;
use super::directory::{Directory, Purpose};
use super::joiners::Joiners;
use super::pipe::SocketPipe;
use super::socket::{Listener, Socket};
use super::task::Task;
use super::{frame, shared};
use crate::buffer::SharedMemory;
use crate::error;
use crate::schedule::Tuning;
use crate::transport::stream::{StreamReceiver, StreamSender};
use crate::transport::{
    Connector, ControlEvent, Inbox, LinkError, LinkId, Outgoing, Receiver, Route, Sender,
};

/// Runs until it is aborted, and its connections end with it.
pub(super) async fn serve(
    listeners: Vec<Listener>,
    (directory, joiners): (Arc<Directory>, Arc<Joiners>),
    inbox: Arc<Inbox>,
    events: UnboundedSender<ControlEvent>,
) {
    let mut acceptor = Acceptor::new(&directory.machine, listeners, directory.own_keys());
    let (spawner, mut tasks) = (&directory.spawner, Vec::new());
    loop {
        let (purpose, socket) = match acceptor.next().await {
            Ok(accepted) => accepted,
            Err(error) => {
                report(&events, error);
                continue;
            }
        };
        let (directory, joiners) = (directory.clone(), joiners.clone());
        let (inbox, events) = (inbox.clone(), events.clone());
        tasks.push(spawner.spawn(async move {
            match purpose {
                Purpose::Join { joiner, terms } => joiners.attend(*joiner, terms, socket).await,
                Purpose::Control(peer) if directory.comes_to_have(peer).await => {
                    pass_on_messages(peer, socket, events).await
                }
                Purpose::Data(link) if directory.comes_to_have(link.from).await => {
                    match accept_link(&directory, link.from, socket).await.map_err(LinkError::from)
                    {
                        Ok(receiver) => inbox.deliver(link, receiver),
                        Err(LinkError::Closed) => {}
                        Err(LinkError::Broken(reason)) => report(&events, reason),
                    }
                }
                purpose => tracing::warn!(?purpose, "a connection came from no rank"),
            }
        }));
        tasks.retain_mut(|task| !task.has_ended());
    }
}

fn report(events: &UnboundedSender<ControlEvent>, reason: impl std::fmt::Display) {
    let _ = events.unbounded_send(ControlEvent::Broken(error::system("accept a link", reason)));
}

async fn pass_on_messages(peer: usize, socket: Socket, events: UnboundedSender<ControlEvent>) {
    let mut socket = tokio::io::BufReader::new(socket);
    while let Ok(message) = frame::read_bytes(&mut socket).await {
        let _ = events.unbounded_send(ControlEvent::Message(peer, message));
    }
}

async fn accept_link(
    directory: &Directory,
    peer: usize,
    socket: Socket,
) -> io::Result<Box<dyn Receiver>> {
    if directory.has_window(&socket) {
        return shared::receiver(socket, directory.readable(peer)).await;
    }

    Ok(match socket {
        Socket::Simulated(stream) => Box::new(StreamReceiver::new(stream)),
        real => Box::new(StreamReceiver::new(SocketPipe::new(real)?)),
    })
}

async fn open_link(
    Dialer { directory, in_memory }: &Dialer,
    peer: usize,
    link: LinkId,
) -> io::Result<Box<dyn Sender>> {
    let socket = directory.dial(peer, &Purpose::Data(link), *in_memory).await?;
    if directory.has_window(&socket) {
        let may_offer = directory.readable(peer).is_some();
        return shared::sender(socket, may_offer, directory.shared_memory.clone()).await;
    }

    Ok(match socket {
        Socket::Simulated(stream) => Box::new(StreamSender::new(stream)),
        real => Box::new(StreamSender::new(SocketPipe::new(real)?)),
    })
}

#[derive(Clone)]
pub(super) struct Dialer {
    directory: Arc<Directory>,
    /// Whether it reaches neighbours through memory.
    in_memory: bool,
}

impl Dialer {
    pub(super) fn new(directory: Arc<Directory>) -> Self {
        Self { in_memory: directory.shares_memory, directory }
    }
}

impl Connector for Dialer {
    fn connect(&self, peer: usize, link: LinkId) -> Result<Box<dyn Sender>, LinkError> {
        let (dialer, (opened, opening)) = (self.clone(), oneshot::channel());
        let task = self.directory.spawner.spawn(async move {
            let _ = opened.send(open_link(&dialer, peer, link).await.map_err(LinkError::from));
        });
        Ok(Box::new(Opening { link: None, opening, _task: task }))
    }

    fn route(&self, peer: usize) -> Route {
        match self.directory.machine.is_simulated() {
            true => Route::Simulated,
            false => self.directory.route(peer, self.in_memory),
        }
    }

    fn host_of(&self, rank: usize) -> u64 {
        self.directory.host_of(rank)
    }

    fn shared_memory(&self) -> Option<&Arc<SharedMemory>> {
        self.directory.is_read_in_place().then_some(&self.directory.shared_memory)
    }

    fn in_memory(&self) -> Option<(Box<dyn Connector>, Tuning)> {
        let dialer = Box::new(Self { in_memory: true, ..self.clone() });
        (!self.directory.machine.is_simulated()).then_some((dialer, super::ONE_MACHINE))
    }
}

type Opened = Result<Box<dyn Sender>, LinkError>;

/// A link that takes nothing until it has been dialed.
struct Opening {
    link: Option<Opened>,
    opening: oneshot::Receiver<Opened>,
    _task: Task,
}

impl Opening {
    /// Says whether the link has come.
    #[cold]
    fn look_for_link(&mut self) -> Result<bool, LinkError> {
        if self.link.is_none() {
            self.link = self.opening.try_recv().unwrap_or(Some(Err(LinkError::Closed)));
        }
        match &self.link {
            Some(Err(error)) => Err(error.clone()),
            link => Ok(link.is_some()),
        }
    }
}

impl Sender for Opening {
    unsafe fn send(&mut self, message: &mut Outgoing) -> Result<bool, LinkError> {
        match &mut self.link {
            // SAFETY: the caller's promise, and the link is dropped with us.
            Some(Ok(link)) => unsafe { link.send(message) },
            _ => self.look_for_link(),
        }
    }

    fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), LinkError> {
        if self.link.is_none()
            && let Poll::Ready(opened) = self.opening.poll_unpin(context)
        {
            self.link = Some(opened.unwrap_or(Err(LinkError::Closed)));
        }
        let Some(Ok(link)) = &mut self.link else { return Ok(()) };
        link.wake_on_progress(context)
    }

    fn written(&mut self) -> u64 {
        let _ = self.look_for_link();
        self.link.as_mut().map_or(1, |opened| opened.as_mut().map_or(0, |link| link.written()))
    }

    fn stop_watching(&mut self) {
        self.link.iter_mut().flatten().for_each(|link| link.stop_watching());
    }
}
