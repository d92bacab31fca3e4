//! A call's memory, kept alive until the call is answered.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use smallvec::SmallVec;

use super::roles::Placing;
use super::{Buffers, Region};
use crate::device::Placed;
use crate::element::DType;
use crate::library::Turn;
use crate::work::{Owner, Work, WorkError, WorkState};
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
    const NONE: Self =
        Self { input: Region::EMPTY, outputs: SmallVec::new_const(), dtype: DType::U8 };

    pub(crate) fn output(&self) -> Region {
        self.outputs.first().copied().unwrap_or(Region::EMPTY)
    }

    /// A clone that is as cheap as a move.
    #[inline(always)]
    pub(crate) fn copy(&self) -> Self {
        match self.outputs[..] {
            [single] => Self { outputs: SmallVec::from_buf([single]), ..*self },
            _ => self.clone(),
        }
    }

    /// The number of elements in the input.
    #[inline]
    pub(crate) fn input_len(&self) -> usize {
        self.dtype.count(self.input.len())
    }

    /// The number of elements in each output.
    #[inline]
    pub(crate) fn output_lens(&self) -> impl Iterator<Item = usize> {
        self.outputs.iter().map(|output| self.dtype.count(output.len()))
    }

    /// The bytes of all of them.
    #[inline]
    pub fn bytes(&self) -> usize {
        match self.outputs[..] {
            [output] => self.input.len() + output.len(),
            ref all => all.iter().fold(self.input.len(), |sum, output| sum + output.len()),
        }
    }
}

trait Reply: Send {
    /// Does nothing the second time.
    fn send(&mut self, outcome: Result<()>, holder: Option<&WorkState>);
}

impl<B: Send + 'static, F: FnOnce(Option<B>, Result<()>) + Send> Reply for Option<(B, F)> {
    fn send(&mut self, outcome: Result<()>, holder: Option<&WorkState>) {
        let Some((owner, reply)) = self.take() else { return };
        let Some(holder) = holder else { return reply(Some(owner), outcome) };
        holder.keep(Box::new(owner));
        reply(None, outcome.and(Err(Error::Closed)));
    }
}

/// A call's memory and the way to answer it. The memory is valid, and nobody else's, until the job
/// is finished or dropped. Dropping it answers [`Error::Closed`].
// All of it is in one box, since it is moved many times.
pub struct Job(Box<Held<dyn Reply>>);

struct Held<R: ?Sized> {
    facts: JobFacts,
    reply: R,
}

/// What a [`Job`] knows of its memory.
pub struct JobFacts {
    /// They must not be read as the host's memory if the job is [`placed`](Job::placed).
    pub(crate) regions: Regions,
    placing: Placing,
    /// Gets the buffers in place of the caller, while a piece of work may be using them.
    holder: Option<Arc<WorkState>>,
    is_borrowed: bool,
    is_answered: bool,
    /// The type and the bytes of the message that this empty one announces, if it does.
    pub(crate) stands_for: Option<(DType, usize)>,
    /// Whether a peer may have written to the outputs.
    pub(crate) started: bool,
    /// Its place in the rank's program order, if it has one.
    pub turn: Option<Turn>,
    /// Whether it is complete only as far as the host goes, and the device still has it.
    pub is_in_flight: bool,
}

impl JobFacts {
    #[inline(always)]
    fn new(regions: Regions, placing: Placing, is_borrowed: bool) -> Self {
        let (holder, stands_for) = (None, None);
        Self {
            regions,
            placing,
            holder,
            is_borrowed,
            is_answered: false,
            stands_for,
            started: false,
            turn: None,
            is_in_flight: false,
        }
    }
}

impl Deref for Job {
    type Target = JobFacts;

    #[inline]
    fn deref(&self) -> &JobFacts {
        &self.0.facts
    }
}

impl DerefMut for Job {
    #[inline]
    fn deref_mut(&mut self) -> &mut JobFacts {
        &mut self.0.facts
    }
}

impl Job {
    /// A job that owns `buffers`. It passes them to `reply` at its end, unless a library still has them.
    #[inline(always)]
    pub fn owned<B: Send + 'static>(
        Buffers { owner, locate }: Buffers<B>,
        reply: impl FnOnce(Option<B>, Result<()>) + Send + 'static,
    ) -> Self {
        let mut held =
            Box::new(Held { facts: JobFacts::new(Regions::NONE, None, false), reply: None });
        // Boxed first, so that the owner does not move after its addresses are taken.
        let (owner, _) = held.reply.insert((owner, reply));
        (held.facts.regions, held.facts.placing) = locate(owner);
        Self(held)
    }

    /// # Safety
    /// The regions must be the host's, and stay alive and unused by anything else until `reply` is called.
    pub(crate) unsafe fn borrowing(
        regions: Regions,
        reply: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Self {
        let reply = Some(((), |_, outcome| reply(outcome)));
        Self(Box::new(Held { facts: JobFacts::new(regions, None, true), reply }))
    }

    /// Why its buffers cannot be used together, if they cannot.
    #[inline]
    pub fn problem(&self) -> Option<&str> {
        self.placing.as_ref()?.as_ref().err().map(|problem| &**problem)
    }

    /// Whether any of its memory may be a device's.
    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.placing.is_some()
    }

    /// Has `owner` run `work` on the job's memory, which stays valid and unused by anything else until
    /// the work ends, or for good if that is given up.
    pub(crate) fn send_work<T: Send + 'static>(
        &mut self,
        owner: &Owner,
        body: impl AsyncFnOnce(&Regions, Option<&Placed>, &WorkState) -> Result<T, WorkError>
        + Send
        + 'static,
    ) -> Result<Work<T>> {
        let unusable = |reason: &str| error::system("hand buffers to a library", reason);
        if self.is_borrowed || self.holder.is_some() {
            return Err(unusable("they are not the call's own"));
        }
        let placed = self.placing.clone().transpose().map_err(|problem| unusable(&problem))?;
        let regions = self.regions.clone();
        let work =
            owner.send(async move |work_state| body(&regions, placed.as_deref(), work_state).await);
        (self.holder, self.started) = (Some(work.work_state.clone()), true);
        Ok(work)
    }

    /// The outcome of the work that [`send_work`](Self::send_work) gave last, once it has one.
    pub(crate) fn collect<T>(&mut self, work: &Work<T>) -> Result<Option<T>, WorkError> {
        let result = work.take().transpose()?;
        self.holder.take_if(|holder| result.is_some() && Arc::ptr_eq(holder, &work.work_state));
        Ok(result)
    }

    /// The device that its buffers are on.
    pub(crate) fn placed(&self) -> Option<&Arc<Placed>> {
        self.placing.as_ref()?.as_ref().ok()
    }

    /// Where its bytes are.
    #[inline]
    pub fn regions(&self) -> &Regions {
        &self.regions
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.regions.dtype
    }

    /// The bytes of all its buffers.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.regions.bytes()
    }

    /// Answers the call.
    #[inline]
    pub fn finish(mut self, outcome: Result<()>) {
        self.answer(outcome);
    }

    fn answer(&mut self, outcome: Result<()>) {
        self.is_answered = true;
        if self.started
            && self.dtype() == DType::Bool
            && self.holder.is_none()
            && !self.is_on_device()
        {
            for output in &self.regions.outputs {
                // A read from a process that gave up may have fetched any bytes.
                // SAFETY: the job still holds the memory, and its executor has let go of it.
                unsafe { output.make_bools() };
            }
        }
        let Held { facts, reply } = &mut *self.0;
        reply.send(outcome, facts.holder.as_deref());
    }
}

impl Drop for Job {
    #[inline]
    fn drop(&mut self) {
        if !self.is_answered {
            self.answer(Err(Error::Closed));
        }
    }
}
