//! Calls on borrowed memory.

use std::time::Duration;

use super::{Buffers, Job, Region, Regions};
use crate::Result;
use crate::element::Element;
use crate::pending::{Pending, Promise};
use crate::wait::{self, Waiting};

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
    let regions = Regions { input: Region::of(input), outputs, dtype: T::DTYPE };
    // SAFETY: the loan keeps the borrows until the job has ended.
    submit(unsafe { Job::borrowing(regions, |outcome| promise.resolve(outcome)) });
    loan.end()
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
