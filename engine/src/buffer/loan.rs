//! Calls on borrowed memory.

use std::time::Duration;

use smallvec::SmallVec;

use super::{Buffers, Job, Region, Regions};
use crate::Result;
use crate::element::Element;
use crate::pending::{Pending, Promise};
use crate::wait::{self, Waiting};

/// What a blocked thread does now and then, such as looking for a signal.
pub type Check<'a> = Option<&'a (dyn Fn() + Sync)>;

const BETWEEN_CHECKS: Duration = Duration::from_millis(20);

fn wait_for<T>(reply: &mut Pending<T>, waiting: Waiting, check: Check<'_>) -> Result<T> {
    let Some(check) = check else { return wait::block_on(reply, waiting.spin()) };
    let mut spin = waiting.spin();
    loop {
        match wait::block_on_for(&mut *reply, std::mem::take(&mut spin), Some(BETWEEN_CHECKS)) {
            Some(outcome) => return outcome,
            None => check(),
        }
    }
}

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
    fn end(&mut self, check: Check<'_>) -> Result<()> {
        let Some(reply) = &mut self.reply else { return Ok(()) };
        let outcome = wait_for(reply, self.waiting, check);
        self.reply = None;
        outcome
    }
}

impl Drop for Lender {
    #[inline]
    fn drop(&mut self) {
        let _ = self.end(None);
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
    (waiting, check): (Waiting, Check<'_>),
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
    lender.end(check)
}

/// Like [`lend`], but the job owns a copy, for a library that might never give the memory back.
pub fn lend_copy<T: Element>(
    input: &[T],
    outputs: &mut [&mut [T]],
    (waiting, check): (Waiting, Check<'_>),
    submit: impl FnOnce(Job),
) -> Result<()> {
    let (promise, mut pending) = Promise::new(waiting);
    let copies =
        Buffers::copies(input.to_vec(), outputs.iter().map(|output| output.to_vec()).collect());
    submit(Job::owned(copies, |copies, outcome| promise.give_back(copies, outcome)));
    let (_, copies) = wait_for(&mut pending, waiting, check)?;
    outputs.iter_mut().zip(copies).for_each(|(output, copy)| output.copy_from_slice(&copy));
    Ok(())
}
