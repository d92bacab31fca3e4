//! Measures how long a group's calls stand still, and for whom.

use std::time::Duration;

use rankwise_engine::executor::Wait;

use super::{GroupState, Ticket};
use crate::rank::Services;
use crate::stats::OpenCall;

#[derive(Default)]
pub(super) struct Meter {
    /// Since when the calls have stood still.
    since: Option<Duration>,
    /// The ranks of the job that they wait for. The first `of_collective` hold up the collective.
    peers: Vec<usize>,
    of_collective: usize,
    /// How long the group has stood still in all.
    pub(super) total: Duration,
}

impl Meter {
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        self.since.is_some()
    }

    pub(super) fn begin(
        &mut self,
        now: Duration,
        members: &[usize],
        of_collective: impl Iterator<Item = Wait>,
        of_transfers: impl Iterator<Item = Wait>,
    ) {
        if self.is_waiting() {
            return;
        }
        self.peers.clear();
        self.peers.extend(of_collective.map(|wait| members[wait.peer()]));
        self.peers.sort_unstable();
        self.peers.dedup();
        self.of_collective = self.peers.len();
        self.peers.extend(of_transfers.map(|wait| members[wait.peer()]));
        self.since = Some(now);
    }

    /// The peers of a collective that `is_idle` are not blamed.
    #[inline(never)]
    pub(super) fn end(&mut self, services: &Services, timer_due: Option<Duration>, is_idle: bool) {
        let Some(since) = self.since.take() else { return };
        let now = services.machine.now();
        self.total += now.saturating_sub(since);
        // If the timer is overdue, this rank was itself stopped or busy, which is no peer's fault.
        let overdue = timer_due.filter(|due| (since..now).contains(due));
        let time = overdue.unwrap_or(now).saturating_sub(since);
        let excused = if is_idle { self.of_collective } else { 0 };
        services.ledger.count_wait(&self.peers[excused..], time);
    }

    /// Lets the record of recent calls show what a running collective waits for.
    pub(super) fn show(&self, services: &Services, call: &OpenCall, started: Option<Duration>) {
        let awaited = self.since.map_or(&[][..], |_| &self.peers[..self.of_collective]);
        services.ledger.show_running(call, started, awaited);
    }
}

impl GroupState {
    pub(super) fn begin_wait(&mut self, now: Duration) {
        let members = &self.shared.membership.members;
        self.meter.begin(now, members, self.collectives.waits(), self.tagged.waits());
    }

    #[inline]
    pub(super) fn end_wait(&mut self) {
        if self.meter.is_waiting() {
            let is_idle = self.running.as_ref().is_some_and(|ticket| ticket.is_idle);
            self.meter.end(&self.services, self.watch.timer_due(), is_idle);
        }
    }

    #[inline(always)]
    pub(super) fn mark_start(&mut self, ticket: &mut Ticket) {
        self.end_wait();
        ticket.started = Some(self.services.machine.now());
        ticket.waited_before = self.meter.total;
    }

    pub(super) fn show_running(&self) {
        if let Some(ticket) = &self.running {
            self.meter.show(&self.services, &ticket.entry, ticket.started);
        }
    }
}
