//! Starts one rank's servers and caches, connects its worker to all, and ends them.

use std::sync::Arc;
use std::time::Duration;

use actix::Recipient;
use rankwise_engine::pending::Pending;
use rankwise_engine::{Error, Result};

use super::actor::{Senders, ServerActor};
use super::cache::CacheActor;
use super::client::LocalSender;
use super::link::Link;
use super::protocol::{Incoming, Request};
use super::state::State;
use super::{Client, ServerSpec};
use crate::group::GroupHandle;
use crate::lane::Lane;
use crate::worker::{Worker, mailbox};

/// A worker's way to one server.
pub struct Connection {
    /// The server itself.
    pub server: Client,
    /// This host's copy of its replicated pieces, if there is one.
    pub cache: Option<Client>,
}

impl Connection {
    /// Tells both that this worker is lost, and why.
    pub fn abort(&self, error: &Error) {
        self.cache.iter().chain([&self.server]).for_each(|client| client.abort(error.clone()));
    }
}

/// What one rank runs for the workers of a group. Dropping it stops that.
#[derive(Default)]
pub struct Service {
    /// An update takes long, and must hold up neither the user nor the links.
    thread: Option<Worker>,
    /// The answering ends.
    links: Vec<Arc<Link>>,
    /// The asking ends of its caches.
    upstream: Vec<Client>,
    /// For each server and cache.
    finished: Vec<Pending<()>>,
}

/// Makes the links that lead to one server, directly or by way of a cache.
#[derive(Clone, Copy)]
struct Wiring<'a> {
    group: &'a GroupHandle,
    spec: &'a ServerSpec,
    timeout: Option<Duration>,
}

impl Wiring<'_> {
    fn own(self) -> usize {
        self.group.membership().rank
    }

    fn link(self, ends: [usize; 2], is_for_cache: bool) -> Arc<Link> {
        let largest = self.spec.pieces.iter().map(|piece| piece.rows * piece.width).max();
        let purpose = (self.spec.rank, is_for_cache);
        Link::open(self.group, ends, purpose, self.timeout, largest.unwrap_or(0))
    }

    fn client(self, peer: usize, is_for_cache: bool) -> Client {
        Client::remote(Lane::new(self.group.rank()), self.link([self.own(), peer], is_for_cache))
    }

    fn local_sender(self, actor: &Recipient<Incoming>, sender: usize) -> LocalSender {
        LocalSender { actor: actor.clone(), sender, waiting: self.group.rank().waiting() }
    }

    /// Links every other rank of `senders` to `actor`.
    fn listen(
        self,
        actor: &Recipient<Incoming>,
        senders: impl Iterator<Item = (usize, bool)>,
    ) -> Vec<Arc<Link>> {
        let others = senders.enumerate().filter(|(_, (rank, _))| *rank != self.own());
        let listen = |(sender, (rank, is_for_cache))| {
            let link = self.link([rank, self.own()], is_for_cache);
            let (local_sender, relayed) = (self.local_sender(actor, sender), link.clone());
            drop(self.group.rank().spawn(|| local_sender.relay(relayed)));
            link
        };
        others.map(listen).collect()
    }
}

impl Service {
    /// Starts this rank's share of `specs`, and gives its worker a connection to each. All
    /// members of `group` call it once. It needs no communication.
    pub fn start(
        group: &GroupHandle,
        specs: &[ServerSpec],
        timeout: Option<Duration>,
    ) -> Result<(Self, Vec<Connection>)> {
        let (mut service, own) = (Self::default(), group.membership().rank);
        let keeps = |spec: &ServerSpec| {
            spec.rank == own || spec.caches.iter().any(|readers| readers[0] == own)
        };
        if specs.iter().any(keeps) {
            let name = format!("rankwise-ps-{}", group.rank().fabric().rank);
            service.thread = Some(Worker::start(group.rank().machine(), name)?);
        }
        let connect = |spec| {
            let wiring = Wiring { group, spec, timeout };
            let server = match spec.rank == own {
                true => service.start_server(wiring),
                false => wiring.client(spec.rank, false),
            };
            let readers = spec.caches.iter().find(|readers| readers.contains(&own));
            let cache = readers.map(|readers| match readers[0] == own {
                true => service.start_cache(wiring, readers),
                false => wiring.client(readers[0], true),
            });
            Connection { server, cache }
        };
        let connections = specs.iter().map(connect).collect();
        Ok((service, connections))
    }

    fn start_server(&mut self, wiring: Wiring<'_>) -> Client {
        let Wiring { group, spec, timeout } = wiring;
        let ((actor, mailbox), members) =
            (mailbox::<ServerActor>(), group.membership().members.clone());
        let (actor, (promise, finished)) = (actor.recipient(), group.rank().promise());
        let workers = (0..members.len()).map(|rank| (rank, false));
        let caches = spec.caches.iter().map(|readers| (readers[0], true));
        let links = wiring.listen(&actor, workers.chain(caches));
        self.links.extend(links.iter().cloned());
        self.finished.push(finished);

        let senders = Senders::new(members.len() + spec.caches.len(), promise);
        let state = State::new(spec.clone(), members);
        let server =
            ServerActor::new(state, senders, links, group.rank().machine().clone(), timeout);
        if let Some(thread) = &self.thread {
            thread.start_actor(mailbox, || server);
        }
        Client::local(wiring.local_sender(&actor, wiring.own()))
    }

    fn start_cache(&mut self, wiring: Wiring<'_>, readers: &[usize]) -> Client {
        let Wiring { group, spec, .. } = wiring;
        let (actor, mailbox) = mailbox::<CacheActor>();
        let (actor, (promise, finished)) = (actor.recipient(), group.rank().promise());
        self.links.extend(wiring.listen(&actor, readers.iter().map(|&rank| (rank, true))));

        let server = wiring.client(spec.rank, true);
        self.upstream.push(server.clone());
        let upstream = server.clone();
        // Whatever has become of this rank's own worker.
        self.finished.push(group.rank().spawn(async move || {
            if finished.await.is_ok() {
                // All readers have their last values, so a server that is lost now does no harm.
                let _ = upstream.ask(vec![Request::Goodbye]).await;
            }
        }));
        let pieces = (0..spec.pieces.len()).filter(|&piece| spec.pieces[piece].is_replicated);
        let senders = Senders::new(readers.len(), promise);
        let cache = CacheActor { server, senders, pieces: pieces.collect(), copy: None };
        if let Some(thread) = &self.thread {
            thread.start_actor(mailbox, || cache);
        }
        Client::local(wiring.local_sender(&actor, 0))
    }

    /// Waits until no worker needs this rank any more. Its own must have said goodbye.
    pub async fn finish(&mut self) -> Result<()> {
        for finished in std::mem::take(&mut self.finished) {
            finished.await?;
        }
        *self = Self::default();
        Ok(())
    }

    /// Stops serving, and gives the workers `error`.
    pub fn abort(&mut self, error: &Error) {
        self.links.iter().for_each(|link| link.fail(error.clone()));
        self.upstream.iter().for_each(|server| server.abort(error.clone()));
        *self = Self::default();
    }
}
