//! A collective that its own caller runs on borrowed memory, with no job.

use super::rounds::Rounds;
use super::{Collective, Fault, Wait};
use crate::buffer::Loan;

/// A running call on a loan's memory. Dropping it before the call has ended closes the group's links.
pub struct Borrowed<'a> {
    rounds: &'a mut Rounds,
    uses_loan: bool,
}

impl Borrowed<'_> {
    /// Starts the call and passes it to `drive`. If that leaves it unfinished, it gets a job and goes on as any
    /// other. Says whether it has finished.
    #[inline(always)]
    pub(super) fn run(
        rounds: &mut Rounds,
        (call, sequence): (Collective, u64),
        loan: Loan<'_>,
        drive: impl FnOnce(&mut Borrowed<'_>),
    ) -> bool {
        let label = rounds.label(&call.signature, sequence);
        let mut borrowed = Borrowed { rounds, uses_loan: true };
        // SAFETY: the loan outlives this function, and on each way out of it the call is taken, given the loan's
        // job, or abandoned.
        unsafe { borrowed.rounds.start_borrowed(call, loan.regions.copy(), label) };
        drive(&mut borrowed);
        let is_finished = borrowed.is_finished();
        match is_finished {
            true => drop(borrowed.rounds.take_finished()),
            false => borrowed.rounds.give_job(loan.into_job()),
        }
        borrowed.uses_loan = false;
        is_finished
    }

    /// Moves it on by one chunk, and says whether it moved.
    #[inline]
    pub fn step(&mut self) -> Result<bool, Fault> {
        self.rounds.step()
    }

    /// Whether it is complete.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.rounds.is_finished()
    }

    /// What it is waiting for.
    pub fn waits(&self) -> impl Iterator<Item = Wait> {
        self.rounds.waits()
    }

    /// Whether a peer has had to be woken since this was last asked.
    #[inline]
    pub fn take_has_woken_peer(&mut self) -> bool {
        self.rounds.take_has_woken_peer()
    }
}

impl Drop for Borrowed<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.uses_loan {
            self.rounds.abandon();
        }
    }
}
