//! Carries a worker's requests to the mailbox of a server or a cache, on any rank.

use std::pin::pin;
use std::sync::Arc;

use actix::Recipient;
use futures_util::future::{Either, select};
use rankwise_engine::pending::{Pending, Promise};
use rankwise_engine::wait::Waiting;
use rankwise_engine::{Error, Result};

use super::link::Link;
use super::protocol::{Incoming, Reply, Request};
use crate::lane::Lane;

/// The asking end of a connection.
#[derive(Clone)]
pub struct Client(Way);

#[derive(Clone)]
enum Way {
    Local(LocalSender),
    Remote(Lane, Arc<Link>),
}

/// Where one sender's messages go in, on the actor's own rank.
#[derive(Clone)]
pub(super) struct LocalSender {
    pub(super) actor: Recipient<Incoming>,
    pub(super) sender: usize,
    pub(super) waiting: Waiting,
}

impl LocalSender {
    fn post(&self, requests: Vec<Request>) -> Pending<Reply> {
        let (promise, pending) = Promise::new(self.waiting);
        let reply = match requests.last().is_some_and(Request::has_reply) {
            true => Some(promise),
            false => {
                promise.resolve(Ok(Reply::Done));
                None
            }
        };
        self.actor.do_send(Incoming { sender: self.sender, requests: Ok(requests), reply });
        pending
    }

    fn report_loss(&self, error: Error) {
        self.actor.do_send(Incoming { sender: self.sender, requests: Err(error), reply: None });
    }

    /// Passes on what comes over `link`, until the sender says goodbye or is lost.
    pub(super) async fn relay(self, link: Arc<Link>) {
        if let Err(error) = self.relay_until_goodbye(&link).await {
            link.fail(error.clone());
            self.report_loss(error);
        }
    }

    async fn relay_until_goodbye(&self, link: &Link) -> Result<()> {
        let mut expected = link.expect(None).await;
        loop {
            let requests: Vec<Request> = link.receive(expected).await?;
            if let Some(Request::Goodbye) = requests.last() {
                drop(self.post(requests));
                return Ok(());
            }
            let has_reply = requests.last().is_some_and(Request::has_reply);
            // Before the reply, since only a waiting call finds out that its peer is lost.
            expected = link.expect(None).await;
            let reply = self.post(requests);
            if has_reply {
                match select(reply, pin!(link.failed())).await {
                    Either::Left((reply, _)) => link.send(reply?).await?,
                    Either::Right((error, _)) => return Err(error),
                }
            }
        }
    }
}

impl Client {
    pub(super) fn local(local_sender: LocalSender) -> Self {
        Self(Way::Local(local_sender))
    }

    pub(super) fn remote(lane: Lane, link: Arc<Link>) -> Self {
        Self(Way::Remote(lane, link))
    }

    /// Queues a batch of requests. If one that needs no reply fails, so does the next.
    pub fn ask(&self, requests: Vec<Request>) -> Pending<Reply> {
        match &self.0 {
            Way::Local(local_sender) => local_sender.post(requests),
            Way::Remote(lane, link) => {
                let link = link.clone();
                lane.run(async move || {
                    exchange(&link, requests).await.inspect_err(|error| link.fail(error.clone()))
                })
            }
        }
    }

    /// Tells the other end that this one is lost, and why.
    pub fn abort(&self, error: Error) {
        match &self.0 {
            Way::Local(local_sender) => local_sender.report_loss(error),
            Way::Remote(_, link) => link.fail(error),
        }
    }
}

async fn exchange(link: &Link, requests: Vec<Request>) -> Result<Reply> {
    let timeout = match requests.last().filter(|last| last.has_reply()) {
        None => return link.send(requests).await.map(|()| Reply::Done),
        Some(Request::Leave) => None,
        // The server's own deadline must come first, since only it knows whom it waits for.
        Some(_) => link.timeout.map(|timeout| timeout.saturating_mul(2)),
    };
    let expected = link.expect(timeout).await;
    link.send(requests).await?;
    link.receive(expected).await
}
