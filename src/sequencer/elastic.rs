//! A sequencer to which any rank submits, and that goes on from view to view.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_channel::mpsc::{UnboundedSender, unbounded};
use futures_util::future::join_all;
use rankwise_engine::error;
use rankwise_engine::pending::Promise;
use rankwise_engine::wait::Waiting;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::backlog::Backlog;
use super::lane::{Lane, Reply, Submission};
use crate::membership::View;
use crate::{Error, Group, Pending, Result};

/// Each lane is a group, with links of its own.
const MAX_LANES: usize = 256;

/// Runs the requests that any rank submits on all members of a job, while ranks join, leave and fail.
///
/// Requests are queued in *lanes*. Those of one lane run one at a time, in the same order on every rank, and lanes run
/// concurrently, each with a group of its own. A request's response is the handler's result on the rank that submitted
/// it.
///
/// ```
/// use rankwise::membership::Membership;
/// use rankwise::{ElasticSequencer, Group, ReduceOp};
///
/// let report = rankwise::sim::Simulation::new(3, 7).run(async |session| {
///     let (membership, view) = Membership::start(&session)?;
///     let (submitter, sequencer) = ElasticSequencer::new(view, "sums", 2)?;
///     let sum = async |group: &Group, value: u32| {
///         Ok(group.all_reduce(vec![value], ReduceOp::Max).await?[0])
///     };
///     let client = async {
///         let answer = submitter.submit(10 * session.rank() as u32).await;
///         membership.leave().await.and(answer)
///     };
///     let (served, answer) = futures_util::future::join(sequencer.serve(async |_| Ok(()), sum), client).await;
///     served.and(answer)
/// })?;
/// assert!(report.results().all(|(rank, answer)| *answer == Ok(10 * rank as u32)));
/// # Ok::<_, rankwise::Error>(())
/// ```
pub struct ElasticSequencer<Request, Response> {
    view: View,
    name: String,
    lanes: Vec<Lane<Request, Response>>,
    /// Why the requests that still wait get no answer.
    ending: Option<Error>,
}

/// The handle that submits requests to an [`ElasticSequencer`]. It can be cloned and used from any thread.
pub struct ElasticSubmitter<Request, Response>(Arc<Queues<Request, Response>>);

struct Queues<Request, Response> {
    lanes: Vec<UnboundedSender<Submission<Request, Response>>>,
    turn: AtomicUsize,
    backlog: Arc<Backlog>,
    waiting: Waiting,
}

impl<Request: Serialize + DeserializeOwned, Response> ElasticSequencer<Request, Response> {
    /// Makes this rank's submitter and sequencer. Every member passes its first view, the same `name`, which tells
    /// sequencers apart and labels their stats, and the same number of `lanes`. It fails if there are no lanes, or more
    /// than 256 of them.
    pub fn new(
        view: View,
        name: &str,
        lanes: usize,
    ) -> Result<(ElasticSubmitter<Request, Response>, Self)> {
        let group = view.group();
        if !(1..=MAX_LANES).contains(&lanes) {
            let reason = format!("it needs from 1 to {MAX_LANES} lanes, not {lanes}");
            return Err(error::refused(group.job_rank(), "a sequencer", reason));
        }
        let backlog = Arc::new(Backlog::new(group, group.config().max_object_bytes));
        let lane = |_| {
            let (sender, submissions) = unbounded();
            (sender, Lane::new(submissions, backlog.clone()))
        };
        let (senders, lanes) = (0..lanes).map(lane).unzip();
        let waiting = group.runtime().waiting().asleep();
        let submitter =
            ElasticSubmitter(Arc::new(Queues { lanes: senders, turn: 0.into(), backlog, waiting }));
        Ok((submitter, Self { view, name: name.to_owned(), lanes, ending: None }))
    }

    /// Runs `handler` on all members' requests, from view to view. It returns `Ok` once this rank has left the job as
    /// planned, and otherwise the error that ended its membership. Dropping the future earlier fails the current view
    /// and makes the rank leave.
    ///
    /// `prepare` runs at the start of each view, while no request is running. It can send state to a new member, or
    /// redistribute that of a lost one. Each lane has its own clone of `handler`, which must make its calls on the
    /// group that it is given.
    ///
    /// An error from either closure fails the view on all members, who go on in the next view. So put an error that
    /// concerns only one request into its `Response`.
    pub async fn serve(
        mut self,
        mut prepare: impl AsyncFnMut(&View) -> Result<()>,
        handler: impl AsyncFnMut(&Group, Request) -> Result<Response> + Clone,
    ) -> Result<()> {
        let mut handlers = vec![handler; self.lanes.len()];
        let outcome = loop {
            let view = &self.view;
            // Also if `prepare` fails, since links that peers open are kept until their group has been made.
            let groups = Vec::from_iter(
                (0..handlers.len()).map(|lane| view.group().dependent((&self.name, lane))),
            );
            groups.iter().for_each(|group| group.set_label(&self.name));
            match prepare(view).await {
                Err(error) => view.group().pass_on(&error),
                Ok(()) => {
                    let lanes = self.lanes.iter_mut().zip(&groups).zip(&mut handlers);
                    join_all(
                        lanes.map(|((lane, group), handler)| lane.serve(view, group, handler)),
                    )
                    .await;
                }
            }
            match view.next().await {
                Ok(Some(next)) => self.view = next,
                last => break last.map(drop),
            }
        };
        let left = || error::rank_lost(self.view.group().job_rank(), crate::Departure::Left);
        self.ending = Some(outcome.clone().err().unwrap_or_else(left));
        outcome
    }
}

impl<Request, Response> Drop for ElasticSequencer<Request, Response> {
    fn drop(&mut self) {
        if self.ending.is_none() {
            // The others would wait for this rank in every later view.
            self.view.abandon();
        }
        let cause = self.ending.take().unwrap_or(Error::Closed);
        self.lanes.iter_mut().for_each(|lane| lane.close(&cause));
    }
}

impl<Request: Serialize + DeserializeOwned, Response> ElasticSubmitter<Request, Response> {
    /// Queues a request whose order among the others does not matter, taking the lanes round-robin, and gives its
    /// response. It fails as [`submit_in`](Self::submit_in) does.
    pub fn submit(&self, request: Request) -> Pending<Response> {
        self.submit_in(self.0.turn.fetch_add(1, Ordering::Relaxed), request)
    }

    /// Queues a request in lane `key % lanes`, after all that this rank has queued there, and gives its response.
    /// Dropping the future does not withdraw it.
    ///
    /// If the view fails, a request that no other rank has seen yet runs in the next view. One that gets no response
    /// fails with [`Error::Interrupted`], which says whether it may have run. A request is refused at once if it
    /// exceeds `collective.max_object_bytes`, or if the waiting requests have reached `collective.max_queued_bytes`.
    pub fn submit_in(&self, key: usize, request: Request) -> Pending<Response> {
        let Queues { lanes, backlog, waiting, .. } = &*self.0;
        let (promise, pending) = Promise::new(*waiting);
        match waiting.check_process().and_then(|()| backlog.admit(&request)) {
            Err(error) => promise.resolve(Err(error)),
            Ok((request, encoded)) => {
                let submission = Submission { request, encoded, reply: Reply::new(promise) };
                if let Err(unsent) = lanes[key % lanes.len()].unbounded_send(submission) {
                    backlog.release(&unsent.into_inner().encoded);
                }
            }
        }
        pending
    }
}

impl<Request, Response> Clone for ElasticSubmitter<Request, Response> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Request, Response> fmt::Debug for ElasticSubmitter<Request, Response> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ElasticSubmitter")
            .field("lanes", &self.0.lanes.len())
            .finish_non_exhaustive()
    }
}

impl<Request, Response> fmt::Debug for ElasticSequencer<Request, Response> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ElasticSequencer").field("name", &self.name).finish_non_exhaustive()
    }
}
