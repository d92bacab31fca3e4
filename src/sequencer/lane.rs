//! One lane of an [`ElasticSequencer`](super::ElasticSequencer), which works in rounds and has no leader.
//!
//! A rank with requests wakes the others. All then gather how many bytes each has, gather those, and run the
//! requests in rank order. A rank that knows of the next view says so in place of a size, which ends the lane
//! after that round.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;

use futures_channel::mpsc::UnboundedReceiver;
use futures_util::future::{Either, select};
use futures_util::{FutureExt, StreamExt};
use rankwise_engine::error;
use rankwise_engine::pending::Promise;
use serde::de::DeserializeOwned;

use super::backlog::Backlog;
use crate::membership::View;
use crate::{Error, Group, Result};

/// A rank adds requests to a round until they have this many bytes or are this many, so that a change of
/// membership and the other ranks' requests do not wait long.
const ROUND_BYTES: usize = 1 << 20;
const ROUND_REQUESTS: usize = 32;
const VIEW_IS_OVER: u64 = u64::MAX;

pub(super) struct Submission<Request, Response> {
    pub(super) request: Request,
    pub(super) encoded: Vec<u8>,
    pub(super) reply: Reply<Response>,
}

/// Even when it is dropped, it says whether its request may have run.
pub(super) struct Reply<Response> {
    promise: Option<Promise<Response>>,
    is_sent: bool,
}

impl<Response> Reply<Response> {
    pub(super) fn new(promise: Promise<Response>) -> Self {
        Self { promise: Some(promise), is_sent: false }
    }

    fn give(&mut self, outcome: Result<Response>) {
        if let Some(promise) = self.promise.take() {
            promise.resolve(outcome.map_err(|cause| error::interrupted(self.is_sent, cause)));
        }
    }
}

impl<Response> Drop for Reply<Response> {
    fn drop(&mut self) {
        self.give(Err(Error::Closed));
    }
}

pub(super) struct Lane<Request, Response> {
    submissions: UnboundedReceiver<Submission<Request, Response>>,
    /// Taken from those, and not yet seen by any other rank.
    unsent: VecDeque<Submission<Request, Response>>,
    /// The requests of this round that have yet to be answered.
    sent: VecDeque<(Request, Reply<Response>)>,
    backlog: Arc<Backlog>,
}

impl<Request, Response> Lane<Request, Response> {
    pub(super) fn new(
        submissions: UnboundedReceiver<Submission<Request, Response>>,
        backlog: Arc<Backlog>,
    ) -> Self {
        Self { submissions, unsent: VecDeque::new(), sent: VecDeque::new(), backlog }
    }

    pub(super) fn close(&mut self, cause: &Error) {
        self.submissions.close();
        let queued = std::iter::from_fn(|| self.submissions.try_recv().ok());
        for mut submission in self.unsent.drain(..).chain(queued) {
            self.backlog.release(&submission.encoded);
            submission.reply.give(Err(cause.clone()));
        }
    }
}

impl<Request: DeserializeOwned, Response> Lane<Request, Response> {
    /// Serves until all members have ended this lane of `view`, or that has failed.
    pub(super) async fn serve(
        &mut self,
        view: &View,
        group: &Group,
        handler: &mut impl AsyncFnMut(&Group, Request) -> Result<Response>,
    ) {
        for round in 0.. {
            match self.round(view, (group, round), handler).await {
                Ok(false) => {}
                Ok(true) => return,
                Err(error) => {
                    self.sent.drain(..).for_each(|(_, mut reply)| reply.give(Err(error.clone())));
                    return view.group().pass_on(&error);
                }
            }
        }
    }

    /// Says whether it was the last.
    async fn round(
        &mut self,
        view: &View,
        (group, round): (&Group, u64),
        handler: &mut impl AsyncFnMut(&Group, Request) -> Result<Response>,
    ) -> Result<bool> {
        self.wait_for_work(view, (group, round)).await?;
        let is_over = view.next().now_or_never().is_some();
        let (count, bytes) = if is_over { (0, 0) } else { self.own_share() };
        if (count > 0 || is_over) && group.handle().round_is_wanted(round).now_or_never().is_none()
        {
            group.handle().want_round(round);
        }
        let own = vec![if is_over { VIEW_IS_OVER } else { bytes as u64 }];
        let (_, sizes) = group.named("requests").all_gather(own, vec![0; group.size()]).await?;
        let is_last = sizes.contains(&VIEW_IS_OVER);
        let limit = (ROUND_BYTES + group.config().max_object_bytes) as u64;
        let checked = |size| match size {
            VIEW_IS_OVER => Ok(0),
            _ if size <= limit => Ok(size as usize),
            _ => Err(self.backlog.unusable("another rank's is over collective.max_object_bytes")),
        };
        let sizes = sizes.into_iter().map(checked).collect::<Result<Vec<_>>>()?;
        let total = sizes.iter().sum();
        if total == 0 {
            return Ok(is_last);
        }

        let mut own = Vec::with_capacity(bytes);
        for Submission { request, encoded, mut reply } in self.unsent.drain(..count) {
            self.backlog.release(&encoded);
            own.extend(encoded);
            reply.is_sent = true;
            self.sent.push_back((request, reply));
        }
        let with_room = group.room(bytes + total).await;
        let (_, all) = with_room.all_gather_uneven(own, vec![0_u8; total], &sizes).await?;
        let mut rest = &all[..];
        for (rank, &size) in sizes.iter().enumerate() {
            let mut requests = rest.split_off(..size).unwrap_or_default();
            if rank == group.rank() {
                self.run_own(group, handler).await?;
                continue;
            }
            while !requests.is_empty() {
                let request = rmp_serde::from_read(&mut requests);
                handler(group, request.map_err(|error| self.backlog.unusable(error))?).await?;
            }
        }
        Ok(is_last)
    }

    async fn run_own(
        &mut self,
        group: &Group,
        handler: &mut impl AsyncFnMut(&Group, Request) -> Result<Response>,
    ) -> Result<()> {
        while let Some((request, mut reply)) = self.sent.pop_front() {
            let response = handler(group, request).await;
            let outcome = response.as_ref().map(drop).map_err(Error::clone);
            reply.give(response);
            outcome?;
        }
        Ok(())
    }

    async fn wait_for_work(&mut self, view: &View, (group, round): (&Group, u64)) -> Result<()> {
        if !self.unsent.is_empty() {
            return Ok(());
        }
        let submission = pin!(async {
            match self.submissions.next().await {
                Some(submission) => submission,
                // A rank without submitters still serves the others.
                None => std::future::pending().await,
            }
        });
        let (failure, next_view) = (pin!(group.handle().failed()), pin!(view.next()));
        let is_wanted = pin!(group.handle().round_is_wanted(round));
        match select(failure, select(submission, select(next_view, is_wanted))).await {
            Either::Left((error, _)) => return Err(error),
            Either::Right((Either::Left((submission, _)), _)) => self.unsent.push_back(submission),
            Either::Right(_) => {}
        }
        Ok(())
    }

    /// How many of the unsent requests go into this round, and their bytes.
    fn own_share(&mut self) -> (usize, usize) {
        let queued = std::iter::from_fn(|| self.submissions.try_recv().ok());
        self.unsent.extend(queued.take(ROUND_REQUESTS - self.unsent.len()));
        let (mut count, mut bytes) = (0, 0);
        while let Some(next) = self.unsent.get(count).filter(|_| bytes < ROUND_BYTES) {
            (count, bytes) = (count + 1, bytes + next.encoded.len());
        }
        (count, bytes)
    }
}
