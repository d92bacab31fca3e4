//! Calls on borrowed memory.

use smallvec::SmallVec;

use super::{Buffers, Job, Region, Regions};
use crate::Result;
use crate::element::Element;
use crate::pending::{Pending, Promise};
use crate::wait::{self, Waiting};

/// The memory of a blocking call, while [`lend`] holds its borrows.
pub struct Loan<'a> {
    pub(crate) regions: Regions,
    lender: &'a mut Lender,
}

/// Keeps the borrows alive until the loan's job has ended, even if its thread unwinds.
struct Lender {
    reply: Option<Pending<()>>,
    waiting: Waiting,
}

impl Lender {
    #[inline]
    fn end(&mut self) -> Result<()> {
        let Some(reply) = &mut self.reply else { return Ok(()) };
        let outcome = wait::block_on(reply, self.waiting.spin());
        self.reply = None;
        outcome
    }
}

impl Drop for Lender {
    #[inline]
    fn drop(&mut self) {
        let _ = self.end();
    }
}

impl Loan<'_> {
    /// Where its bytes are.
    #[inline]
    pub fn regions(&self) -> &Regions {
        &self.regions
    }

    /// A job that another thread can work on. It must be finished at once if this is a thread where
    /// [`Waiting::may_block`] fails.
    pub fn into_job(self) -> Job {
        let (promise, pending) = Promise::new(self.lender.waiting);
        self.lender.reply = Some(pending);
        // SAFETY: the lender keeps the borrows until the job has ended.
        unsafe { Job::borrowing(self.regions, |outcome| promise.resolve(outcome)) }
    }
}

/// Passes borrowed memory to `run`, which completes the call or makes a job of the loan. Then this blocks until
/// that job has ended, and gives its outcome.
#[inline(always)]
pub fn lend<T: Element>(
    input: &[T],
    outputs: &mut [&mut [T]],
    waiting: Waiting,
    run: impl FnOnce(Loan<'_>),
) -> Result<()> {
    waiting.check_process()?;
    let outputs = match outputs {
        [single] => SmallVec::from_buf([Region::of_mut(single)]),
        all => all.iter_mut().map(|output| Region::of_mut(output)).collect(),
    };
    let regions = Regions { input: Region::of(input), outputs, dtype: T::DTYPE };
    let mut lender = Lender { reply: None, waiting };
    run(Loan { regions, lender: &mut lender });
    lender.end()
}

/// Like [`lend`], but the job owns a copy, for a library that might never give the memory back.
pub fn lend_copy<T: Element>(
    input: &[T],
    outputs: &mut [&mut [T]],
    waiting: Waiting,
    submit: impl FnOnce(Job),
) -> Result<()> {
    let (promise, pending) = Promise::new(waiting);
    let copies =
        Buffers::copies(input.to_vec(), outputs.iter().map(|output| output.to_vec()).collect());
    submit(Job::owned(copies, |copies, outcome| promise.give_back(copies, outcome)));
    let (_, copies) = wait::block_on(pending, waiting.spin())?;
    outputs.iter_mut().zip(copies).for_each(|(output, copy)| output.copy_from_slice(&copy));
    Ok(())
}
