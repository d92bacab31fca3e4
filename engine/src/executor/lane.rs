//! The messages that a library carries one way between this rank and a peer.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Cause, Direction, Fault, Transfer};
use crate::buffer::Job;
use crate::call::Difference;
use crate::element::DType;
use crate::errand::{Errand, Trouble};
use crate::library::{Communicator, Setting, run_transfer};
use crate::transport::Traffic;

#[derive(Clone, Copy)]
pub(super) struct Address {
    pub(super) direction: Direction,
    pub(super) peer: usize,
    pub(super) tag: u64,
}

/// The type and the length of a send or a receive.
pub(super) fn describe(job: &Job) -> Vec<u64> {
    vec![job.dtype() as u64, (job.bytes() / job.dtype().size()) as u64]
}

pub(super) fn compare(
    Address { peer, tag, .. }: Address,
    ours: &[u64],
    theirs: &[u64],
) -> Result<(), Fault> {
    let word = |index| [ours, theirs].map(|words| words.get(index).copied().unwrap_or(u64::MAX));
    let name = |dtype: u64| {
        DType::ALL.get(dtype as usize).map_or("unknown", |dtype| dtype.name()).to_owned()
    };
    let difference = Difference::between("type", word(0), name)
        .or_else(|| Difference::between("length", word(1), |len| len.to_string()));
    let Some(difference) = difference else { return Ok(()) };
    Err(Fault {
        peer,
        cause: Cause::Differs(format!("the message with tag {tag}"), Box::new(difference)),
    })
}

pub(super) struct Lane<T> {
    pub(super) communicator: Arc<dyn Communicator>,
    pub(super) queue: VecDeque<Transfer<T>>,
    /// That of the first.
    pub(super) errand: Option<Errand<Traffic>>,
}

impl<T> Lane<T> {
    /// Starts or finishes the first message, and says whether it did.
    pub(super) fn step(
        &mut self,
        direction: Direction,
        traffic: &mut Traffic,
        finished: &mut Vec<Transfer<T>>,
    ) -> Result<bool, Trouble> {
        let Some(Transfer { job, .. }) = self.queue.front_mut() else { return Ok(false) };
        let Some(errand) = &self.errand else {
            let held = self.communicator.clone();
            self.errand = Some(job.send_errand(
                self.communicator.owner(),
                async move |regions, placed, estate| {
                    let setting = Setting { estate, has_turn: false, on_device: None };
                    // SAFETY: the errand has the job's memory.
                    unsafe { run_transfer(&*held, direction, (regions, placed), setting) }.await
                },
            )?);
            return Ok(true);
        };
        let Some(Traffic { sent, received }) = job.collect(errand)? else { return Ok(false) };
        (traffic.sent, traffic.received) = (traffic.sent + sent, traffic.received + received);
        self.errand = None;
        finished.extend(self.queue.pop_front());
        Ok(true)
    }
}
