//! One order for concurrent requests, the same on every rank.

mod backlog;
mod elastic;
mod lane;

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use backlog::Backlog;
pub use elastic::{ElasticSequencer, ElasticSubmitter};
use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_util::StreamExt;
use futures_util::future::{Either, select};
use rankwise_engine::pending::Promise;
use rankwise_engine::wait;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Group, Pending, Result};

struct Submission<Request, Response> {
    request: Request,
    encoded: Vec<u8>,
    reply: Promise<Response>,
}

/// Runs the requests that one leader rank submits on every rank of a group, one at a time and in the same order.
///
/// Two request handlers of a service that use one group at once can make their collectives in different orders on
/// different ranks. To avoid that, they [`submit`](Submitter::submit) requests on the leader, and every rank calls
/// [`serve`](Self::serve). While it serves, only its handler may use the group. An [`ElasticSequencer`] takes requests
/// on any rank, and survives changes of membership.
///
/// ```
/// use rankwise::{Config, ReduceOp, Sequencer};
///
/// rankwise::run(&Config::with_ranks(3), |session| {
///     let world = session.world();
///     let (submitter, sequencer) = Sequencer::new(world, 0);
///     let answer = (session.rank() == 0).then(|| submitter.submit(7_u32));
///     drop(submitter); // Serving ends when the leader has no submitter left.
///     sequencer.serve_blocking(|request| {
///         world.all_reduce(vec![request], ReduceOp::Sum).wait()
///     })?;
///     if let Some(answer) = answer {
///         assert_eq!(answer.wait()??, [21]);
///     }
///     Ok::<_, rankwise::Error>(())
/// })?;
/// # Ok::<_, rankwise::Error>(())
/// ```
pub struct Sequencer<Request, Response> {
    group: Group,
    leader: usize,
    submissions: UnboundedReceiver<Submission<Request, Response>>,
    backlog: Arc<Backlog>,
    has_ended: bool,
}

/// The handle that submits requests to a [`Sequencer`]. It can be cloned, and only the leader's accepts requests.
pub struct Submitter<Request, Response> {
    group: Group,
    leader: usize,
    submissions: UnboundedSender<Submission<Request, Response>>,
    backlog: Arc<Backlog>,
}

impl<Request: Serialize + DeserializeOwned, Response> Sequencer<Request, Response> {
    /// Makes this rank's submitter and sequencer. Every member of `group` calls it with the same `leader`, which is a
    /// rank within the group.
    pub fn new(group: &Group, leader: usize) -> (Submitter<Request, Response>, Self) {
        let (sender, submissions) = unbounded();
        let (group, backlog) =
            (group.named("sequencer"), Arc::new(Backlog::new(group, usize::MAX)));
        let submitter = Submitter {
            group: group.clone(),
            leader,
            submissions: sender,
            backlog: backlog.clone(),
        };
        (submitter, Self { group, leader, submissions, backlog, has_ended: false })
    }

    /// Runs `handler` on each of the leader's requests, in order and to completion, even if the submitter has stopped
    /// waiting. The handler's result on the leader is the response.
    ///
    /// It returns `Ok` once the leader has dropped all its submitters, and an error when the group fails. The group's
    /// time-out does not limit the wait for the next request. Dropping the future before it ends fails the group.
    pub async fn serve<F>(mut self, mut handler: impl FnMut(Request) -> F) -> Result<()>
    where
        F: Future<Output = Response>,
    {
        while let Some((request, reply)) = self.next().await? {
            let response = handler(request).await;
            if let Some(reply) = reply {
                reply.resolve(Ok(response));
            }
        }
        Ok(())
    }

    /// Runs `handler` on each of the leader's requests, and blocks until the leader has dropped all its submitters or
    /// the group fails. It is the form of [`serve`](Self::serve) for a handler that blocks or computes.
    pub fn serve_blocking(self, mut handler: impl FnMut(Request) -> Response) -> Result<()> {
        self.group.runtime().waiting().may_block()?;
        wait::block_on(self.serve(|request| std::future::ready(handler(request))), Duration::ZERO)
    }

    async fn next(&mut self) -> Result<Option<(Request, Option<Promise<Response>>)>> {
        // No request encodes to nothing, so an empty message means the end.
        if self.group.rank() != self.leader {
            let encoded = self.group.idling().broadcast_bytes(Vec::new(), self.leader).await?;
            self.has_ended = encoded.is_empty();
            let request = (!self.has_ended).then(|| rmp_serde::from_slice(&encoded)).transpose();
            let request = request.map_err(|error| self.backlog.unusable(error));
            return Ok(request.inspect_err(|e| self.group.fail(e.clone()))?.map(|r| (r, None)));
        }
        let submission = match select(self.submissions.next(), pin!(self.group.failed())).await {
            Either::Left((submission, _)) => submission,
            Either::Right((error, _)) => return Err(error),
        };
        let Some(Submission { request, encoded, reply }) = submission else {
            self.has_ended = true;
            return self.group.broadcast_bytes(Vec::new(), self.leader).await.map(|_| None);
        };
        self.backlog.release(&encoded);
        match self.group.broadcast_bytes(encoded, self.leader).await {
            Ok(_) => Ok(Some((request, Some(reply)))),
            Err(error) => {
                reply.resolve(Err(error.clone()));
                Err(error)
            }
        }
    }
}

impl<Request, Response> Drop for Sequencer<Request, Response> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.group.abort("its sequencer stopped serving");
        }
        self.submissions.close();
        while let Ok(submission) = self.submissions.try_recv() {
            submission.reply.resolve(Err(self.group.failure().unwrap_or(Error::Closed)));
        }
    }
}

impl<Request: Serialize + DeserializeOwned, Response> Submitter<Request, Response> {
    /// Queues a request for every rank to run, and gives the result of the leader's handler.
    ///
    /// It is refused, with no harm to the group, on a rank that is not the leader, if the request cannot be serialized,
    /// or if the waiting requests have reached `collective.max_queued_bytes`. It also fails if the group has failed.
    pub fn submit(&self, request: Request) -> Pending<Response> {
        let (reply, pending) = self.group.runtime().promise();
        match self.admit(&request) {
            Err(error) => reply.resolve(Err(error)),
            Ok((request, encoded)) => {
                let sent = self.submissions.unbounded_send(Submission { request, encoded, reply });
                if let Err(unsent) = sent {
                    let error = self.group.failure().unwrap_or(Error::Closed);
                    unsent.into_inner().reply.resolve(Err(error));
                }
            }
        }
        pending
    }

    /// The leader runs the request as the others will decode it, so all see the same value.
    fn admit(&self, request: &Request) -> Result<(Request, Vec<u8>)> {
        let group = &self.group;
        if group.rank() != self.leader {
            return Err(self
                .backlog
                .unusable(format!("only the leader, rank {}, submits", self.leader)));
        }
        group.failure().map_or(Ok(()), Err)?;
        self.backlog.admit(request)
    }
}

impl<Request, Response> Clone for Submitter<Request, Response> {
    fn clone(&self) -> Self {
        Self {
            group: self.group.clone(),
            leader: self.leader,
            submissions: self.submissions.clone(),
            backlog: self.backlog.clone(),
        }
    }
}

impl<Request, Response> fmt::Debug for Submitter<Request, Response> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submitter").field("leader", &self.leader).finish_non_exhaustive()
    }
}

impl<Request, Response> fmt::Debug for Sequencer<Request, Response> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequencer").field("leader", &self.leader).finish_non_exhaustive()
    }
}
