//! Calls on serde values, whose sizes the receivers do not know.
//!
//! A collective is two calls, of which the first gathers the sizes. A send tells its size on the control links.

use std::fmt::Display;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use futures_channel::oneshot;
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use rankwise_actors::group::{Admission, Call, CallOptions, Filled};
use rankwise_actors::rank::protocol::Offer;
use rankwise_engine::buffer::{Buffers, Job};
use rankwise_engine::call::digest;
use rankwise_engine::error;
use rankwise_engine::executor::{Counts, Direction};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Group, collective};
use crate::{CallKind, Error, Pending, Result};

/// A value that the object calls, such as [`Group::broadcast_object`], can receive. It is implemented for every owned
/// type that serde can deserialize, including a vector whose length the receiver does not know.
pub trait Object: DeserializeOwned + Send + 'static {}

impl<T: DeserializeOwned + Send + 'static> Object for T {}

/// What one rank makes of values and bytes.
#[derive(Clone, Copy)]
struct Codec {
    rank: usize,
    limit: usize,
}

impl Codec {
    fn checked_size(self, size: u64, sender: usize) -> Result<usize> {
        let limit = self.limit;
        usize::try_from(size).ok().filter(|&size| size <= limit).ok_or_else(|| {
            self.unusable(format!(
                "that of rank {sender} has {size} bytes, and collective.max_object_bytes is {limit}"
            ))
        })
    }

    fn encode<T: Serialize + ?Sized>(self, value: &T) -> Result<Vec<u8>> {
        let bytes = rmp_serde::to_vec_named(value).map_err(|error| self.unusable(error))?;
        self.checked_size(bytes.len() as u64, self.rank).map(|_| bytes)
    }

    fn decode<T: Object>(self, bytes: &[u8]) -> Result<T> {
        let unfit =
            |error| self.unusable(format!("it is no {}: {error}", std::any::type_name::<T>()));
        rmp_serde::from_slice(bytes).map_err(unfit)
    }

    /// The values that lie end to end in `bytes`.
    fn decode_all<T: Object>(self, mut bytes: &[u8], sizes: &[usize]) -> Result<Vec<T>> {
        let parts = sizes.iter().filter_map(|&size| bytes.split_off(..size).filter(|_| size > 0));
        parts.map(|part| self.decode(part)).collect()
    }

    fn unusable(self, reason: impl Display) -> Error {
        error::refused(self.rank, "an object", reason)
    }
}

impl Group {
    /// Gives every rank the root's `value`, like `dist.broadcast_object_list`. The other ranks may pass `None`.
    ///
    /// Values travel as MessagePack. The group fails if the root passes `None`, or a value that takes more than
    /// `collective.max_object_bytes`.
    ///
    /// ```
    /// rankwise::run(&rankwise::Config::with_ranks(2), |session| {
    ///     let names = (session.rank() == 0).then(|| vec!["a".to_owned(), "b".to_owned()]);
    ///     assert_eq!(session.world().broadcast_object(names.as_ref(), 0).wait()?, ["a", "b"]);
    ///     assert_eq!(session.world().all_gather_object(&session.rank()).wait()?, [0, 1]);
    ///     Ok::<_, rankwise::Error>(())
    /// })?;
    /// # Ok::<_, rankwise::Error>(())
    /// ```
    #[doc(alias = "broadcast_object_list")]
    pub fn broadcast_object<T: Serialize + Object>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> Pending<T> {
        let own = match value {
            _ if root != self.rank() => Ok(Vec::new()),
            Some(value) => self.codec().encode(value),
            None => Err(self.codec().unusable("the root has given none")),
        };
        self.exchange((CallKind::Broadcast, Some(root)), own, |mut values| {
            values.pop().ok_or(Error::Closed)
        })
    }

    /// Gives the root every rank's `value`, in rank order, like `dist.gather_object`. The other ranks get an empty
    /// list. The group fails if a serialized value exceeds `collective.max_object_bytes`.
    pub fn gather_object<T: Serialize + Object>(&self, value: &T, root: usize) -> Pending<Vec<T>> {
        self.exchange((CallKind::Gather, Some(root)), self.codec().encode(value), Ok)
    }

    /// Gives every rank the list of all ranks' values, in rank order, like `dist.all_gather_object`. The group fails if
    /// a serialized value exceeds `collective.max_object_bytes`.
    pub fn all_gather_object<T: Serialize + Object>(&self, value: &T) -> Pending<Vec<T>> {
        self.exchange((CallKind::AllGather, None), self.codec().encode(value), Ok)
    }

    /// Sends a serializable `value` to `peer`, and finishes once `peer` has received it. It fails if the serialized
    /// value exceeds `collective.max_object_bytes`. The tags of objects are separate from those of
    /// [`send`](Self::send).
    #[doc(alias = "send_object_list")]
    pub fn send_object<T: Serialize + ?Sized>(
        &self,
        value: &T,
        peer: usize,
        tag: u64,
    ) -> Pending<()> {
        let (promise, pending) = self.runtime().promise();
        match self
            .job_rank_of(peer)
            .and_then(|job_rank| Ok((job_rank, self.codec().encode(value)?)))
        {
            Err(error) => promise.resolve(Err(error)),
            Ok((job_rank, bytes)) => {
                let offer = self.handle.new_offer(tag, bytes.len());
                let (is_open, mut has_ended) = oneshot::channel::<()>();
                let job = Job::owned(Buffers::input(bytes), move |_, outcome| {
                    drop(is_open);
                    promise.resolve(outcome);
                });
                self.submit(
                    Call::Tagged(Direction::Send, peer, tag_of(offer)),
                    job,
                    Admission::Now(None),
                );
                // A send that was refused must not be waited for.
                if has_ended.try_recv().is_ok() {
                    self.handle.offer(job_rank, offer);
                }
            }
        }
        pending
    }

    /// Receives the next object that `peer` sends with this `tag`. It fails if `peer` is lost, at the group's time-out,
    /// or if the object does not deserialize as a `T`.
    #[doc(alias = "recv_object_list")]
    pub fn receive_object<T: Object>(&self, peer: usize, tag: u64) -> Pending<T> {
        self.receive_offered(Some(peer), tag, |_, value| value)
    }

    /// Receives the next object with this `tag` from any rank, and gives the sender's rank in the group with it.
    ///
    /// Losing some of the other members does not fail it. It fails if all have gone, if the sender dies before its
    /// object has arrived, if the group fails or times out, or if the object does not deserialize as a `T`.
    pub fn receive_object_from_any<T: Object>(&self, tag: u64) -> Pending<(usize, T)> {
        self.receive_offered(None, tag, |peer, value| (peer, value))
    }

    fn receive_offered<T: Object, R: Send + 'static>(
        &self,
        peer: Option<usize>,
        tag: u64,
        answer: fn(usize, T) -> R,
    ) -> Pending<R> {
        let (group, (promise, pending)) = (self.clone(), self.runtime().promise());
        let sender = match peer.map(|peer| self.job_rank_of(peer)).transpose() {
            Ok(sender) if self.runtime().waiting().check_process().is_ok() => sender,
            refused => {
                promise.resolve(refused.and(Err(Error::Closed)));
                return pending;
            }
        };
        let offer = self.handle.take_offer(sender, tag);
        // On the arbiter, it ends even if nobody awaits it.
        drop(self.runtime().spawn(async move || {
            let codec = group.codec();
            let received = async {
                let (sender, offer) = group.wait_for_offer(sender, offer).await?;
                let peer =
                    group.members().iter().position(|&it| it == sender).ok_or(Error::Closed)?;
                let len = codec.checked_size(offer.len, sender)?;
                Ok((peer, group.room(len).await.receive(vec![0; len], peer, tag_of(offer)).await?))
            };
            let received = received.await.inspect_err(|error| group.pass_on(error));
            // Before the answer, so that the caller's handle can be the last and wait for the shutdown.
            drop(group);
            promise.resolve(
                received.and_then(|(peer, bytes)| Ok(answer(peer, codec.decode(&bytes)?))),
            );
        }));
        pending
    }

    async fn wait_for_offer(
        &self,
        sender: Option<usize>,
        offer: oneshot::Receiver<(usize, Offer)>,
    ) -> Result<(usize, Offer)> {
        let is_awaited =
            |&rank: &usize| rank != self.job_rank() && sender.is_none_or(|it| it == rank);
        let awaited = Vec::from_iter(self.members().iter().copied().filter(is_awaited));
        let deadline = pin!(async {
            let Some(after) = self.timeout() else { return pending().await };
            let _ = self.runtime().sleep(after, ()).await;
            error::timeout(self.job_rank(), CallKind::Receive, after, awaited.clone(), Vec::new())
        });
        let (failure, loss) = (pin!(self.handle.failed()), pin!(self.handle.all_gone(&awaited)));
        match select(offer, select(failure, select(loss, deadline))).await {
            Either::Left((offer, _)) => offer.map_err(|_| Error::Closed),
            Either::Right((Either::Left((error, _)), _)) => Err(error),
            Either::Right((Either::Right((other, _)), _)) => Err(other.factor_first().0),
        }
    }

    fn exchange<T: Object, R: Send + 'static>(
        &self,
        (kind, root): (CallKind, Option<usize>),
        own: Result<Vec<u8>>,
        answer: fn(Vec<T>) -> Result<R>,
    ) -> Pending<R> {
        let (promise, pending) = self.runtime().promise();
        let mut own = match self.job_rank_of(root.unwrap_or(0)).and(own) {
            Ok(own) => own,
            Err(error) => {
                self.handle.fail_in_turn(error.clone());
                promise.resolve(Err(error));
                return pending;
            }
        };
        let name = root
            .map_or(format!("{kind} of objects"), |root| format!("{kind} of objects, root {root}"));
        let options = CallOptions {
            name: Some(name.into()),
            mode: Default::default(),
            ..self.settings.options.clone()
        };
        let (tell_sizes, mut sizes) = oneshot::channel();
        let buffers = Buffers::pair(vec![own.len() as u64], vec![0_u64; self.size()]);
        let job = Job::owned(buffers, |buffers, _| drop(tell_sizes.send(buffers)));
        // The room is for the bytes, so the sizes take theirs beside it.
        let room = Admission::Now(self.take_reserved());
        self.handle.submit(
            &collective(CallKind::AllGather, None, None, Counts::Even),
            job,
            &options,
            Admission::Now(None),
        );

        // Whichever of the stand-in and the real job fails or ends the call takes it.
        let promise = Arc::new(Mutex::new(Some(promise)));
        let resolve = move |outcome| {
            promise
                .lock()
                .take()
                .into_iter()
                .zip([outcome])
                .for_each(|(it, outcome)| it.resolve(outcome))
        };
        let on_error = resolve.clone();
        let stand_in = Job::owned(Buffers::none(), move |_, outcome| {
            if let Err(error) = outcome {
                on_error(Err(error));
            }
        });
        let (codec, members) = (self.codec(), self.handle.membership().members.clone());
        let (bytes, receives) = (own.len(), root.is_none_or(|root| root == self.rank()));
        self.handle.submit_deferred((kind, root), (stand_in, bytes), (&options, room), move || {
            let (_, sizes) = sizes.try_recv().ok().flatten().flatten().ok_or(Error::Closed)?;
            let sizes =
                sizes.iter().zip(&*members).map(|(&size, &rank)| codec.checked_size(size, rank));
            let sizes = sizes.collect::<Result<Vec<_>>>()?;
            let (total, counts) =
                (sizes.iter().sum(), (kind != CallKind::Broadcast).then(|| sizes.clone()));
            let finish = move |all: Option<Vec<u8>>, outcome: Result<()>| {
                let all = outcome.and(all.ok_or(Error::Closed));
                resolve(all.and_then(|all| answer(codec.decode_all(&all, &sizes)?)));
            };
            let job = if kind == CallKind::Broadcast {
                own.resize(total, 0);
                Job::owned(Buffers::in_place(own), finish)
            } else {
                let buffers = Buffers::pair(own, vec![0_u8; if receives { total } else { 0 }]);
                Job::owned(buffers, move |buffers, outcome| finish(buffers.map(|it| it.1), outcome))
            };
            Ok(Filled { job, counts })
        });
        pending
    }

    fn codec(&self) -> Codec {
        Codec { rank: self.job_rank(), limit: self.config().max_object_bytes }
    }

    fn job_rank_of(&self, peer: usize) -> Result<usize> {
        self.runtime().waiting().check_process()?;
        let outside =
            || self.codec().unusable(format!("rank {peer} is not in a group of {}", self.size()));
        self.members().get(peer).copied().ok_or_else(outside)
    }
}

/// Each object's bytes have a tag of their own, which no user's is likely to equal.
fn tag_of(offer: Offer) -> u64 {
    digest(&("object", offer.number))
}
