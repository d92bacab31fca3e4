//! Ends calls that are late. Before it does, it asks the members who never made the call.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_engine::{Error, error};

use super::state::Turn;
use super::{GroupState, Ticket};
use crate::rank::overlay::DIRECT_UP_TO;
use crate::rank::protocol::{Notice, Presence};

/// How long a roll call waits for a member that may be stopped.
const ROLL_CALL_LIMIT: Duration = Duration::from_millis(250);

struct RollCall {
    call: String,
    after: Duration,
    ends_at: Duration,
    /// Those asked, and what they have answered.
    answers: BTreeMap<usize, Option<Presence>>,
}

#[derive(Default)]
pub(super) struct Deadlines {
    /// No call's deadline is earlier. It may belong to a call that has ended.
    earliest: Option<Duration>,
    close_by: Option<Duration>,
    roll_call: Option<RollCall>,
}

pub(super) fn earliest(moments: impl IntoIterator<Item = Option<Duration>>) -> Option<Duration> {
    moments.into_iter().flatten().min()
}

impl Deadlines {
    pub(super) fn add(&mut self, deadline: Option<Duration>) {
        if deadline.is_some_and(|moment| self.earliest.is_none_or(|known| moment < known)) {
            self.earliest = deadline;
        }
    }

    pub(super) fn close_by(&mut self, moment: Duration) {
        self.close_by = earliest([self.close_by, Some(moment)]);
    }

    pub(super) fn next(&self) -> Option<Duration> {
        earliest([
            self.roll_call.as_ref().map(|roll| roll.ends_at).or(self.earliest),
            self.close_by,
        ])
    }
}

impl GroupState {
    pub(super) fn check_deadlines(&mut self) {
        let now = self.services.machine.now();
        if self.deadlines.next().is_none_or(|due| now < due) || !self.is_busy() {
            return;
        }
        if self.deadlines.roll_call.is_some() {
            return self.end_roll_call();
        }
        if self.deadlines.close_by.is_some_and(|moment| moment <= now) {
            return self.fail(Error::Closed, true);
        }
        let queued = self.queue.iter().filter_map(|turn| match turn {
            Turn::Call(posted) => Some(&posted.ticket),
            Turn::Refused(_) => None,
        });
        let in_flight = self.in_flight.iter().map(|it| &it.ticket);
        let tickets = in_flight.chain(&self.running).chain(queued).chain(self.tagged.tickets());
        let first =
            tickets.filter(|ticket| ticket.deadline().is_some()).min_by_key(|t| t.deadline());
        self.deadlines.earliest = first.and_then(Ticket::deadline);
        let Some(late) = first.filter(|_| self.deadlines.earliest <= Some(now)) else { return };

        let (rank, after) = (self.services.fabric.rank, late.timeout.unwrap_or_default());
        if self.tagged.tickets().any(|ticket| std::ptr::eq(ticket, late)) {
            let awaited = self.job_ranks(self.tagged.waits()).into_iter().collect();
            return self.fail(error::timeout(rank, late.kind, after, awaited, Vec::new()), true);
        }
        let is_running = self.running.as_ref().is_some_and(|ticket| std::ptr::eq(ticket, late));
        let call = if is_running { self.running_call() } else { late.kind.to_string() };
        let ends_at = now + ROLL_CALL_LIMIT;
        self.deadlines.roll_call =
            Some(RollCall { call, after, ends_at, answers: BTreeMap::new() });
        // The call is late, whatever comes now.
        self.watch.collective_is_blocked = true;
        let members = self.shared.membership.members.clone();
        // A large group asks only the awaited ranks, then those that they await, and so on. All its
        // members may time out at once, and would otherwise open a link for every pair.
        match members.len() {
            ..=DIRECT_UP_TO => self.ask(members.iter().copied()),
            _ => self.ask(self.job_ranks(self.collectives.waits())),
        }
    }

    /// Asks those not yet asked, and ends the roll call if no answer is due.
    fn ask(&mut self, peers: impl IntoIterator<Item = usize>) {
        let Some(mut roll_call) = self.deadlines.roll_call.take() else { return };
        for peer in peers.into_iter().filter(|&peer| peer != self.services.fabric.rank) {
            roll_call.answers.entry(peer).or_insert_with(|| {
                self.tell(peer, Notice::RollCall);
                None
            });
        }
        let is_complete = roll_call.answers.values().all(Option::is_some);
        self.deadlines.roll_call = Some(roll_call);
        if is_complete {
            self.end_roll_call();
        }
    }

    pub(super) fn on_presence(&mut self, peer: usize, mut presence: Presence) {
        let Some(roll_call) = &mut self.deadlines.roll_call else { return };
        let awaited = std::mem::take(&mut presence.awaited);
        roll_call.answers.insert(peer, Some(presence));
        self.ask(awaited);
    }

    fn end_roll_call(&mut self) {
        let Some(RollCall { call, after, answers, .. }) = self.deadlines.roll_call.take() else {
            return;
        };
        let last_calls = answers.into_iter().filter_map(|(peer, answer)| {
            let last = match answer.map(|presence| presence.last_call) {
                None => "does not answer".to_owned(),
                Some(None) => "has made no call in this group".to_owned(),
                Some(Some((number, kind))) if number < self.sequence => {
                    format!("last made {kind} #{number}")
                }
                Some(Some(_)) => return None,
            };
            Some((peer, last))
        });
        let awaited = self.job_ranks(self.collectives.waits()).into_iter().collect();
        self.fail(
            error::timeout(self.services.fabric.rank, call, after, awaited, last_calls.collect()),
            true,
        );
    }
}
