//! A call's memory, kept alive until the call is answered.

use std::sync::Arc;

use smallvec::SmallVec;

use super::roles::Placing;
use super::{Buffers, Region};
use crate::device::Placed;
use crate::element::DType;
use crate::errand::{Errand, Estate, Owner, Trouble};
use crate::{Error, Result, error};

/// Where a call's bytes are.
#[derive(Clone)]
pub struct Regions {
    /// Only ever read.
    pub(crate) input: Region,
    /// Read and written. Only a fused all-reduce has more or fewer than one.
    pub(crate) outputs: SmallVec<[Region; 1]>,
    pub(crate) dtype: DType,
}

impl Regions {
    pub(crate) fn output(&self) -> Region {
        self.outputs.first().copied().unwrap_or(Region::EMPTY)
    }
}

trait Reply: Send {
    fn send(self: Box<Self>, outcome: Result<()>, heir: Option<&Estate>);
}

impl<B: Send + 'static, F: FnOnce(Option<B>, Result<()>) + Send> Reply for (B, F) {
    fn send(self: Box<Self>, outcome: Result<()>, heir: Option<&Estate>) {
        let (owner, reply) = *self;
        let Some(heir) = heir else { return reply(Some(owner), outcome) };
        heir.keep(Box::new(owner));
        reply(None, outcome.and(Err(Error::Closed)));
    }
}

/// A call's memory and the way to answer it. The memory is valid, and nobody else's, until the job
/// is finished or dropped. Dropping it answers [`Error::Closed`].
pub struct Job {
    /// They must not be read as the host's memory if the job is [`placed`](Self::placed).
    pub(crate) regions: Regions,
    placing: Placing,
    reply: Option<Box<dyn Reply>>,
    /// Gets the buffers in place of the caller, while an errand may be using them.
    heir: Option<Arc<Estate>>,
    is_borrowed: bool,
    /// The type and the bytes of the message that this empty one announces, if it does.
    pub(crate) stands_for: Option<(DType, usize)>,
    /// Whether a peer may have written to the outputs.
    pub(crate) started: bool,
}

impl Job {
    /// A job that owns `buffers`. It passes them to `reply` at its end, unless a library still has them.
    #[inline(always)]
    pub fn owned<B: Send + 'static>(
        buffers: Buffers<B>,
        reply: impl FnOnce(Option<B>, Result<()>) + Send + 'static,
    ) -> Self {
        // Boxed first, so that the owner does not move after its addresses are taken.
        let mut held = Box::new((buffers.owner, reply));
        let (regions, placing) = (buffers.locate)(&mut held.0);
        Self {
            regions,
            placing,
            reply: Some(held),
            heir: None,
            stands_for: None,
            is_borrowed: false,
            started: false,
        }
    }

    /// # Safety
    /// The regions must be the host's, and stay alive and unused by anything else until `reply` is called.
    pub(crate) unsafe fn borrowing(
        regions: Regions,
        reply: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Self {
        let reply = Box::new(((), |_, outcome| reply(outcome)));
        Self {
            regions,
            placing: None,
            reply: Some(reply),
            heir: None,
            stands_for: None,
            is_borrowed: true,
            started: false,
        }
    }

    /// Why its buffers cannot be used together, if they cannot.
    #[inline]
    pub fn problem(&self) -> Option<&str> {
        self.placing.as_ref()?.as_ref().err().map(|problem| &**problem)
    }

    /// Whether any of its memory may be a device's.
    pub(crate) fn is_on_device(&self) -> bool {
        self.placing.is_some()
    }

    /// Has `owner` run `work` on the job's memory, which stays valid and unused by anything else until
    /// the work ends, or for good if that is given up.
    pub(crate) fn send_errand<T: Send + 'static>(
        &mut self,
        owner: &Owner,
        work: impl AsyncFnOnce(&Regions, Option<&Placed>, &Estate) -> Result<T, Trouble>
        + Send
        + 'static,
    ) -> Result<Errand<T>> {
        let unusable = |reason: &str| error::system("hand buffers to a library", reason);
        if self.is_borrowed || self.heir.is_some() {
            return Err(unusable("they are not the call's own"));
        }
        let placed = self.placing.clone().transpose().map_err(|problem| unusable(&problem))?;
        let regions = self.regions.clone();
        let errand =
            owner.send(async move |estate| work(&regions, placed.as_deref(), estate).await);
        (self.heir, self.started) = (Some(errand.estate.clone()), true);
        Ok(errand)
    }

    /// The outcome of the errand that [`send_errand`](Self::send_errand) gave last, once it has one.
    pub(crate) fn collect<T>(&mut self, errand: &Errand<T>) -> Result<Option<T>, Trouble> {
        let result = errand.take().transpose()?;
        self.heir.take_if(|heir| result.is_some() && Arc::ptr_eq(heir, &errand.estate));
        Ok(result)
    }

    /// The device that its buffers are on.
    pub(crate) fn placed(&self) -> Option<&Placed> {
        self.placing.as_ref()?.as_deref().ok()
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.regions.dtype
    }

    /// The number of elements in the input.
    #[inline]
    pub fn input_len(&self) -> usize {
        self.regions.input.len() / self.dtype().size()
    }

    /// The number of elements in each output.
    #[inline]
    pub fn output_lens(&self) -> impl Iterator<Item = usize> {
        self.regions.outputs.iter().map(|output| output.len() / self.dtype().size())
    }

    /// The bytes of all its buffers.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.regions.input.len() + self.regions.outputs.iter().map(|r| r.len()).sum::<usize>()
    }

    /// Answers the call.
    #[inline]
    pub fn finish(mut self, outcome: Result<()>) {
        self.answer(outcome);
    }

    fn answer(&mut self, outcome: Result<()>) {
        let Some(reply) = self.reply.take() else { return };
        if self.started
            && self.dtype() == DType::Bool
            && self.heir.is_none()
            && !self.is_on_device()
        {
            for output in &self.regions.outputs {
                // A read from a process that gave up may have fetched any bytes, and a bool must
                // be 0 or 1.
                // SAFETY: the job still holds the memory, and its executor has let go of it.
                unsafe { output.bytes_mut() }.iter_mut().for_each(|byte| *byte &= 1);
            }
        }
        reply.send(outcome, self.heir.as_deref());
    }
}

impl Drop for Job {
    #[inline]
    fn drop(&mut self) {
        if self.reply.is_some() {
            self.answer(Err(Error::Closed));
        }
    }
}
