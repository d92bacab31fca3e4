//! Runs one group's collectives, one at a time. Most go straight to the group's own links, and those
//! on a device or a library run as an [`ExternalCall`].

use std::sync::Arc;
use std::task::Context;

use super::external::{ExternalCall, GroupResources};
use super::in_flight::InFlight;
use super::rounds::Rounds;
use super::{Borrowed, Collective, Fault, Membership, Wait};
use crate::buffer::{Job, Loan};
use crate::call::Signature;
use crate::library::Backend;
use crate::transport::{Fabric, Links, Traffic};

/// The executor of a group's collectives.
pub struct Collectives {
    resources: GroupResources,
    external_call: Option<Box<ExternalCall>>,
    /// Whether the last call has gone over the group's own links although it has a library.
    skips_library: bool,
}

impl Collectives {
    /// An idle executor. It opens no link until a call needs one.
    pub fn new(fabric: &Arc<Fabric>, backend: Option<Arc<Backend>>, group: &Membership) -> Self {
        let (rounds, traffic) = (Rounds::new(fabric, group), Traffic::default());
        Self {
            resources: GroupResources {
                rounds,
                backend,
                communicator: None,
                group: group.clone(),
                traffic,
                in_flight: InFlight::default(),
            },
            skips_library: false,
            external_call: None,
        }
    }

    /// The signature of the running call.
    pub fn signature(&self) -> Option<&Signature> {
        self.external_call
            .as_ref()
            .map(|external_call| &external_call.call.signature)
            .or(self.resources.rounds.signature())
    }

    /// A digest of the group's members in their order.
    pub fn members_digest(&self) -> u64 {
        self.resources.rounds.members_digest
    }

    /// Whether `call` may start now, or else must wait for stream-ordered calls to end on the device.
    #[inline]
    pub fn admits(&self, call: &Collective) -> bool {
        self.resources.in_flight.admits(call.signature.mode)
    }

    /// How many stream-ordered calls have ended on the device since this was last asked.
    #[inline]
    pub fn take_ended_flights(&mut self) -> usize {
        std::mem::take(&mut self.resources.in_flight.ended)
    }

    /// Starts the group's call number `sequence`. No other may be running.
    #[inline(always)]
    pub fn start(&mut self, call: Collective, job: Job, sequence: u64) {
        let label = self.resources.rounds.label(&call.signature, sequence);
        self.skips_library = call.signature.mode.skips_library;
        if (self.resources.backend.is_none() || self.skips_library) && !job.is_on_device() {
            return self.resources.rounds.start(call, job, label);
        }
        self.start_external_call(call, job, label);
    }

    /// Starts the group's call number `sequence` on its own links, and has `drive` move it on. No other may be
    /// running. Says whether it has finished; otherwise it now runs as if it had been [started](Self::start).
    #[inline(always)]
    pub fn run_borrowed(
        &mut self,
        (call, sequence): (Collective, u64),
        loan: Loan<'_>,
        drive: impl FnOnce(&mut Borrowed<'_>),
    ) -> bool {
        Borrowed::run(&mut self.resources.rounds, (call, sequence), loan, drive)
    }

    /// The group's own links for collectives.
    pub fn links(&mut self) -> &mut Links {
        self.resources.rounds.links()
    }

    #[inline(never)]
    fn start_external_call(&mut self, call: Collective, job: Job, label: [u64; 2]) {
        self.external_call = Some(Box::new(ExternalCall::new(call, job, label)));
    }

    /// Moves the running call on by one chunk, and says whether it moved.
    #[inline]
    pub fn step(&mut self) -> Result<bool, Fault> {
        let moved = match &mut self.external_call {
            None => self.resources.rounds.step(),
            Some(external_call) => external_call.step(&mut self.resources),
        };
        if self.resources.in_flight.is_empty() { moved } else { Ok(moved? | self.watch_flights()?) }
    }

    #[inline(never)]
    fn watch_flights(&mut self) -> Result<bool, Fault> {
        let GroupResources { in_flight, communicator: Some(communicator), group, .. } =
            &mut self.resources
        else {
            return Ok(false);
        };
        in_flight.step(communicator).map_err(Fault::failure(group.rank))
    }

    /// Whether the running call is complete.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.external_call.as_ref().map_or_else(
            || self.resources.rounds.is_finished(),
            |external_call| external_call.is_done(),
        )
    }

    /// Whether another thread has the running call, and may need this one's core.
    #[inline]
    pub fn is_away(&self) -> bool {
        (self.external_call.is_some() || !self.resources.in_flight.is_empty())
            && self.resources.rounds.signature().is_none()
    }

    /// Takes the running call's job if the call is complete.
    #[inline(always)]
    pub fn take_finished(&mut self) -> Option<Job> {
        if self.external_call.is_none() {
            return self.resources.rounds.take_finished();
        }
        self.external_call
            .take_if(|external_call| external_call.is_done())
            .map(|external_call| external_call.job)
    }

    /// Closes the links for good, and takes the running call's job.
    pub fn abandon(&mut self, has_failed: bool) -> Option<Job> {
        let (direct, communicator) =
            (self.resources.rounds.abandon(), self.resources.communicator.take());
        communicator
            .iter()
            .filter(|_| has_failed)
            .for_each(|communicator| communicator.on_failure());
        communicator.iter().for_each(|communicator| self.resources.in_flight.abandon(communicator));
        self.external_call
            .take()
            .map(|external_call| external_call.abandon(communicator))
            .or(direct)
    }

    /// Whether all members are known to be in the library's call, so that one who leaves has done its part.
    pub fn is_past_check(&self) -> bool {
        self.is_in_library()
            && self.resources.backend.as_ref().is_some_and(|backend| backend.checks_signatures)
    }

    /// Takes what the links have carried, or the library was given, since it was last taken.
    #[inline]
    pub fn take_traffic(&mut self) -> Traffic {
        let own = self.resources.rounds.take_traffic();
        let has_used_library = self.resources.backend.is_some() && !self.skips_library;
        if has_used_library { std::mem::take(&mut self.resources.traffic) } else { own }
    }

    /// Whether a peer has had to be woken since this was last asked.
    pub fn take_has_woken_peer(&mut self) -> bool {
        self.resources.rounds.take_has_woken_peer()
    }

    /// What the running call is waiting for. A library does not say, so the neighbours stand for all.
    pub fn waits(&self) -> impl Iterator<Item = Wait> {
        let (rank, ranks) = (self.resources.group.rank, self.resources.group.members.len());
        let count = if self.is_in_library() { (ranks - 1).min(2) } else { 0 };
        let neighbours =
            [1, ranks - 1].into_iter().take(count).map(move |step| (rank + step) % ranks);
        self.resources.rounds.waits().chain(neighbours.map(Wait::Receiving))
    }

    /// Whether `wait` is for data that may still come after its sender has gone.
    pub fn is_on_the_wire(&self, wait: Wait) -> bool {
        self.is_in_library() || self.resources.rounds.is_on_the_wire(wait)
    }

    /// Asks to be woken when the call can go on. The caller must step once more before it sleeps.
    pub fn wake_on_progress(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        self.external_call.iter().for_each(|external_call| external_call.wake_on_progress(context));
        self.resources.in_flight.wake_on_progress(context);
        self.resources.rounds.wake_on_progress(context)
    }

    fn is_in_library(&self) -> bool {
        let has_work =
            self.external_call.as_ref().is_some_and(|external_call| external_call.has_work());
        // A call that waits for its peers on the links says better whom the group waits for.
        let is_only_in_flight =
            !self.resources.in_flight.is_empty() && self.resources.rounds.signature().is_none();
        self.resources.backend.is_some() && has_work || is_only_in_flight
    }
}

impl Drop for Collectives {
    fn drop(&mut self) {
        self.abandon(false);
    }
}
