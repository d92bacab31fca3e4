//! Measures how long a group's calls stand still, and for whom.

use std::time::Duration;

use super::{GroupState, Ticket};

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

impl GroupState {
    pub(super) fn begin_wait(&mut self, now: Duration) {
        if self.meter.since.is_some() {
            return;
        }
        let (peers, members) = (&mut self.meter.peers, &self.shared.membership.members);
        peers.clear();
        peers.extend(self.collectives.waits().map(|wait| members[wait.peer()]));
        peers.sort_unstable();
        peers.dedup();
        self.meter.of_collective = peers.len();
        peers.extend(self.tagged.waits().map(|wait| members[wait.peer()]));
        self.meter.since = Some(now);
    }

    #[inline]
    pub(super) fn end_wait(&mut self) {
        if self.meter.since.is_some() {
            self.count_wait();
        }
    }

    #[inline(never)]
    fn count_wait(&mut self) {
        if let Some(since) = self.meter.since.take() {
            let now = self.services.machine.now();
            self.meter.total += now.saturating_sub(since);
            // If the timer is overdue, this rank was itself stopped or busy, which is no peer's fault.
            let overdue = self.watch.timer_due().filter(|due| (since..now).contains(due));
            let time = overdue.unwrap_or(now).saturating_sub(since);
            let is_idle = self.running.as_ref().is_some_and(|ticket| ticket.is_idle);
            let excused = if is_idle { self.meter.of_collective } else { 0 };
            self.services.ledger.count_wait(&self.meter.peers[excused..], time);
        }
    }

    #[inline(always)]
    pub(super) fn mark_start(&mut self, ticket: &mut Ticket) {
        self.end_wait();
        ticket.started = Some(self.services.machine.now());
        ticket.waited_before = self.meter.total;
    }

    /// Lets the record of recent calls show what the running collective waits for.
    pub(super) fn show_running(&self) {
        let Some(ticket) = &self.running else { return };
        let Meter { since, peers, of_collective, .. } = &self.meter;
        let awaited = since.map_or(&[][..], |_| &peers[..*of_collective]);
        self.services.ledger.show_running(&ticket.entry, ticket.started, awaited);
    }
}
