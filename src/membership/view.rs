//! One agreed set of members, and the way to the next.

use std::fmt;
use std::sync::Arc;

use futures_channel::mpsc::UnboundedSender;
use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Shared;

use super::changes::Wish;
use crate::{Error, Group, ReduceOp, Result};

/// What follows a view: another, or nothing for a rank that has left.
pub(super) type Next = Result<Option<Arc<ViewState>>>;

/// A view without its hold on the membership, which itself keeps the latest.
pub(super) struct ViewState {
    pub(super) epoch: u64,
    pub(super) group: Group,
    next: Shared<oneshot::Receiver<Next>>,
}

impl ViewState {
    pub(super) fn new(epoch: u64, group: Group) -> (Arc<Self>, oneshot::Sender<Next>) {
        let (sender, next) = oneshot::channel();
        (Arc::new(Self { epoch, group, next: next.shared() }), sender)
    }

    pub(super) fn abandon(&self) {
        self.group.abort("it has stopped taking part");
    }
}

/// The job's members between two changes of membership, with a [`Group`] of them. Every member goes through the same
/// views in the same order.
///
/// A view keeps all later views' groups open, so drop it once you have moved on.
#[derive(Clone)]
pub struct View {
    link: Arc<ViewState>,
    wishes: UnboundedSender<Wish>,
}

impl View {
    pub(super) fn new(link: Arc<ViewState>, wishes: UnboundedSender<Wish>) -> Self {
        Self { link, wishes }
    }

    /// Returns the view's number, which is the same on all members and grows with each change. It may skip values.
    pub fn epoch(&self) -> u64 {
        self.link.epoch
    }

    /// Returns the group of this view's members, in the order in which they joined. If the group fails, the members
    /// agree on a new view.
    pub fn group(&self) -> &Group {
        &self.link.group
    }

    /// Gives the next view if the membership has changed, and otherwise this view again. It gives `None` to a rank that
    /// has left.
    ///
    /// This is a collective on the view's group, so all members move on at the same point among their calls. Call it
    /// between steps, and after any failed call, in which case it waits for the next view.
    ///
    /// # Errors
    /// It fails if this rank is no longer a member: too few ranks were left, the others went on without it, or it has
    /// shut down.
    pub fn advance(&self) -> impl Future<Output = Result<Option<Self>>> + Send + use<> {
        let is_over = vec![self.is_over()];
        let (is_over, view) =
            (self.group().named("advance").all_reduce(is_over, ReduceOp::Or), self.clone());
        async move {
            match is_over.await {
                Ok(is_over) if !is_over[0] => Ok(Some(view)),
                _ => view.next().await,
            }
        }
    }

    /// Whether this rank knows what follows it.
    pub(crate) fn is_over(&self) -> bool {
        self.link.next.clone().now_or_never().is_some()
    }

    /// The blocking form of [`next`](Self::next).
    #[cfg(feature = "train")]
    pub(crate) fn wait_for_next(&self) -> Result<Option<Self>> {
        let view = self.clone();
        self.group().runtime().spawn(async move || view.next().await).wait()?
    }

    /// Waits for the view that follows, with no regard to where the other members are.
    pub(crate) async fn next(&self) -> Result<Option<Self>> {
        let next = self.link.next.clone().await.unwrap_or(Err(Error::Closed))?;
        Ok(next.map(|link| Self::new(link, self.wishes.clone())))
    }

    /// Has this rank leave, and fails each view from this one on that it is still in.
    pub(crate) fn abandon(&self) {
        let _ = self.wishes.unbounded_send(Wish::Abandon);
        let next = |link: &Arc<ViewState>| link.next.clone().now_or_never()?.ok()?.ok()?;
        std::iter::successors(Some(self.link.clone()), next).for_each(|link| link.abandon());
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} of {:?})", self.epoch(), self.group().members())
    }
}
