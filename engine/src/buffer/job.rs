//! A call's memory, kept alive until the call is answered.

use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::{Buffer, Region};
use crate::element::{DType, Element};
use crate::pending::{Pending, Promise};
use crate::wait::{self, Waiting};
use crate::{Error, Result};

/// Where a call's bytes are.
pub struct Regions {
    /// Only ever read.
    pub(crate) input: Region,
    /// Read and written. Only a fused all-reduce has more or fewer than one.
    pub(crate) outputs: SmallVec<[Region; 1]>,
    pub(crate) dtype: DType,
}

impl Regions {
    fn new<T: Element>(input: Region, outputs: SmallVec<[Region; 1]>) -> Self {
        Self { input, outputs, dtype: T::DTYPE }
    }
}

/// The buffers of an async call, and the part that each plays.
pub struct Buffers<B> {
    owner: B,
    regions: fn(&mut B) -> Regions,
}

impl<B: Buffer> Buffers<B> {
    /// One buffer that is read and written.
    pub fn in_place(owner: B) -> Self {
        let regions = |b: &mut B| Regions::new::<B::Element>(Region::EMPTY, smallvec![b.region()]);
        Self { owner, regions }
    }

    /// One buffer that is only read.
    pub fn input(owner: B) -> Self {
        let regions = |b: &mut B| Regions::new::<B::Element>(b.region(), smallvec![Region::EMPTY]);
        Self { owner, regions }
    }
}

impl<I: Buffer, O: Buffer<Element = I::Element>> Buffers<(I, O)> {
    /// An input and an output.
    pub fn pair(input: I, output: O) -> Self {
        let regions = |(input, output): &mut (I, O)| {
            Regions::new::<I::Element>(input.region(), smallvec![output.region()])
        };
        Self { owner: (input, output), regions }
    }
}

impl<B: Buffer> Buffers<Vec<B>> {
    /// A list of buffers that are read and written.
    pub fn list(owner: Vec<B>) -> Self {
        let regions = |list: &mut Vec<B>| {
            Regions::new::<B::Element>(Region::EMPTY, list.iter_mut().map(B::region).collect())
        };
        Self { owner, regions }
    }
}

impl Buffers<()> {
    /// No buffers at all.
    pub fn none() -> Self {
        Self {
            owner: (),
            regions: |()| Regions::new::<u8>(Region::EMPTY, smallvec![Region::EMPTY]),
        }
    }
}

trait Reply: Send {
    fn send(self: Box<Self>, outcome: Result<()>);
}

impl<B: Send, F: FnOnce(B, Result<()>) + Send> Reply for (B, F) {
    fn send(self: Box<Self>, outcome: Result<()>) {
        let (owner, reply) = *self;
        reply(owner, outcome);
    }
}

/// A call's memory and the way to answer it. The memory is valid, and nobody else's, until the job
/// is finished or dropped. Dropping it answers [`Error::Closed`].
pub struct Job {
    pub(crate) regions: Regions,
    reply: Option<Box<dyn Reply>>,
    /// Whether a peer may have written to the outputs.
    pub(crate) started: bool,
}

impl Job {
    /// A job that owns `buffers`, and passes them to `reply` at its end.
    pub fn owned<B: Send + 'static>(
        buffers: Buffers<B>,
        reply: impl FnOnce(B, Result<()>) + Send + 'static,
    ) -> Self {
        // Boxed first, so that the owner does not move after its addresses are taken.
        let mut held = Box::new((buffers.owner, reply));
        let regions = (buffers.regions)(&mut held.0);
        Self { regions, reply: Some(held), started: false }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.regions.dtype
    }

    /// The number of elements in the input.
    pub fn input_len(&self) -> usize {
        self.regions.input.len() / self.dtype().size()
    }

    /// The number of elements in each output.
    pub fn output_lens(&self) -> impl Iterator<Item = usize> {
        self.regions.outputs.iter().map(|output| output.len() / self.dtype().size())
    }

    /// The bytes of all its buffers.
    pub fn bytes(&self) -> usize {
        self.regions.input.len() + self.regions.outputs.iter().map(|r| r.len()).sum::<usize>()
    }

    /// Answers the call.
    pub fn finish(mut self, outcome: Result<()>) {
        self.answer(outcome);
    }

    fn answer(&mut self, outcome: Result<()>) {
        let Some(reply) = self.reply.take() else { return };
        if self.started && self.dtype() == DType::Bool {
            for output in &self.regions.outputs {
                // A read from a process that gave up may have fetched any bytes, and a bool must
                // be 0 or 1.
                // SAFETY: the job still holds the memory, and its executor has let go of it.
                unsafe { output.bytes_mut() }.iter_mut().for_each(|byte| *byte &= 1);
            }
        }
        reply.send(outcome);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.answer(Err(Error::Closed));
    }
}

/// Passes borrowed memory to `submit` as a job, and blocks until that job has ended.
///
/// `submit` must finish the job at once on a thread where [`Waiting::may_block`] fails.
pub fn lend<T: Element>(
    input: &[T],
    outputs: &mut [&mut [T]],
    waiting: Waiting,
    submit: impl FnOnce(Job),
) -> Result<()> {
    /// Keeps the borrow alive until the job has ended, even if `submit` or the wait unwinds.
    struct Loan(Option<Pending<()>>, Duration);

    impl Loan {
        fn end(&mut self) -> Result<()> {
            let outcome = self.0.as_mut().map_or(Ok(()), |call| wait::block_on(call, self.1));
            self.0 = None;
            outcome
        }
    }

    impl Drop for Loan {
        fn drop(&mut self) {
            let _ = self.end();
        }
    }

    let (promise, pending) = Promise::new(waiting);
    let mut loan = Loan(Some(pending), waiting.spin());
    let outputs = outputs.iter_mut().map(|output| Region::of_mut(output)).collect();
    submit(Job {
        regions: Regions::new::<T>(Region::of(input), outputs),
        reply: Some(Box::new(((), move |(), outcome| promise.resolve(outcome)))),
        started: false,
    });
    loan.end()
}
