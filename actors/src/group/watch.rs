//! Turns whatever keeps a call from finishing into an error: a deadline, a peer that is gone, or
//! a peer that made another call.

use std::collections::{BTreeMap, BTreeSet};
use std::task;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use rankwise_engine::Error;
use rankwise_engine::call::{Difference, list_difference};
use rankwise_engine::error::{self, Departure};
use rankwise_engine::executor::{Cause, Fault, Wait};
use rankwise_engine::transport::LinkError;

use super::actor::Turn;
use super::{GroupActor, Ticket};
use crate::rank::RankMessage;
use crate::rank::protocol::{Claim, Failure, Notice};

/// A waiting call probes its peers within this time.
const PROBE_DELAY: Duration = Duration::from_millis(50);
/// A rank often goes because another failed. Its departure is blamed only if no such news, and
/// none of its last data, comes within this time.
const DEPARTURE_GRACE: Duration = Duration::from_millis(100);

/// Peers are ranks of the job here.
#[derive(Default)]
pub(super) struct Watch {
    /// No call's deadline is earlier. It may belong to a call that has ended.
    earliest_deadline: Option<Duration>,
    close_by: Option<Duration>,
    timer: Option<(Duration, LocalBoxFuture<'static, ()>)>,
    /// Whether the calls have moved since peers were last probed.
    pub(super) has_changed: bool,
    /// The peers that know the running collective's signature, and those that owe us news.
    have_claim: BTreeSet<usize>,
    owe_news: BTreeSet<usize>,
    /// Peers' claims about collectives that have not started here.
    claims: BTreeMap<usize, Claim>,
    departed: BTreeMap<usize, (Departure, Duration)>,
    /// The earliest failure that another rank has told of.
    doom: Option<Failure>,
    /// A lane that has met a fault only waits to learn the cause.
    pub(super) collective_is_blocked: bool,
    pub(super) tagged_is_blocked: bool,
}

fn earliest(moments: impl IntoIterator<Item = Option<Duration>>) -> Option<Duration> {
    moments.into_iter().flatten().min()
}

impl Watch {
    pub(super) fn add_deadline(&mut self, deadline: Option<Duration>) {
        self.earliest_deadline = earliest([self.earliest_deadline, deadline]);
        self.has_changed = true;
    }

    pub(super) fn close_by(&mut self, moment: Duration) {
        self.close_by = earliest([self.close_by, Some(moment)]);
    }
}

impl GroupActor {
    fn job_ranks(&self, waits: impl Iterator<Item = Wait>) -> BTreeSet<usize> {
        waits.map(|wait| self.shared.membership.members[wait.peer()]).collect()
    }

    fn awaited(&self) -> BTreeSet<usize> {
        self.job_ranks(self.collectives.waits().chain(self.tagged.waits()))
    }

    /// The running collective, as errors name it.
    fn running_call(&self) -> String {
        let Some(signature) = self.collectives.signature() else { return "a call".to_owned() };
        let name = signature.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
        format!("{} #{}{name}", signature.kind, self.sequence)
    }

    fn fail_mismatch(&mut self, call: String, peer: usize, difference: Difference) {
        let Difference { field, values: [ours, theirs] } = difference;
        let sides = [(self.services.fabric.rank, ours), (peer, theirs)];
        self.fail(error::mismatch(call, field, sides), true);
    }

    pub(super) fn on_start(&mut self) {
        self.watch.have_claim.clear();
        if !self.watch.claims.is_empty() {
            self.compare_claims();
        }
        self.apply_doom();
    }

    pub(super) fn on_fault(&mut self, Fault { peer, cause }: Fault) {
        let peer = self.shared.membership.members[peer];
        match cause {
            Cause::Link(LinkError::Closed) | Cause::OtherCall => self.probe(peer),
            Cause::Link(LinkError::Broken(reason)) => {
                let rank = self.services.fabric.rank;
                let action = format!("use the link between ranks {rank} and {peer}");
                self.fail(error::system(action, reason), true);
            }
            Cause::Differs(call, difference) => self.fail_mismatch(call, peer, *difference),
        }
    }

    pub(super) fn on_notice(&mut self, peer: usize, notice: Notice) {
        match notice {
            Notice::Probe(None) => {}
            Notice::Probe(Some(claim)) => {
                self.watch.claims.insert(peer, claim);
                self.compare_claims();
            }
            Notice::Failed(failure) => {
                if self.watch.doom.as_ref().is_none_or(|doom| failure.sequence < doom.sequence) {
                    self.watch.doom = Some(failure);
                }
            }
            Notice::Left => self.on_departure(peer, Departure::Left),
        }
    }

    pub(super) fn on_departure(&mut self, peer: usize, cause: Departure) {
        let now = self.services.clock.now();
        let (known, _) = self.watch.departed.entry(peer).or_insert((cause.clone(), now));
        if *known == Departure::Disconnected {
            *known = cause;
        }
    }

    /// Fails the group if another rank has, unless a collective from before that is still to end.
    pub(super) fn apply_doom(&mut self) {
        let sequence = self.sequence;
        if let Some(doom) = self.watch.doom.take_if(|doom| doom.sequence <= sequence) {
            self.fail(doom.error, false);
        }
    }

    fn compare_claims(&mut self) {
        let Some(signature) = self.collectives.signature() else { return };
        let (members, sequence) = (&self.shared.membership.members, self.sequence);
        let due = self.watch.claims.extract_if(.., |_, claim| claim.sequence <= sequence);
        let differs =
            due.filter(|(_, claim)| claim.sequence == sequence).find_map(|(peer, claim)| {
                let order = list_difference("order of members", members, &claim.members);
                Some((peer, order.or_else(|| signature.difference(&claim.signature))?))
            });
        if let Some((peer, difference)) = differs {
            self.fail_mismatch(format!("call #{sequence}"), peer, difference);
        }
    }

    fn probe(&mut self, peer: usize) {
        let signature = self.collectives.signature().filter(|_| self.watch.have_claim.insert(peer));
        let claim = signature.map(|signature| Claim {
            sequence: self.sequence,
            signature: signature.clone(),
            members: self.shared.membership.members.clone(),
        });
        if self.watch.owe_news.insert(peer) || claim.is_some() {
            let group = self.shared.membership.id;
            self.services.rank.do_send(RankMessage::Probe { group, peer, claim });
        }
    }

    /// Does what is due for calls that cannot move, and sets a timer for what is due next.
    pub(super) fn keep_watch(&mut self, task: &mut task::Context<'_>) {
        self.apply_doom();
        while self.is_busy() {
            let now = self.services.clock.now();
            let next_probe = self.watch.has_changed.then(|| now + PROBE_DELAY);
            let due = [
                self.blame_departed(now),
                next_probe,
                self.watch.earliest_deadline,
                self.watch.close_by,
            ];
            let Some(due) = earliest(due) else { return };
            // A timer that is set too early only costs a look, and saves setting one for each call.
            let timer = match &mut self.watch.timer {
                Some((moment, timer)) if *moment <= due => timer,
                stale => &mut stale.insert((due, self.services.clock.sleep_until(due))).1,
            };
            if timer.poll_unpin(task).is_pending() {
                return;
            }
            (self.watch.timer, self.watch.has_changed) = (None, false);
            self.awaited().into_iter().for_each(|peer| self.probe(peer));
            self.check_deadlines();
        }
    }

    /// Fails the group if it waits for a rank that is long gone, or says when it will.
    fn blame_departed(&mut self, now: Duration) -> Option<Duration> {
        if self.watch.departed.is_empty() {
            return None;
        }
        let awaited = self.awaited();
        let departed = self.watch.departed.iter().filter(|(peer, _)| awaited.contains(peer));
        let (&peer, (cause, since)) = departed.min_by_key(|(_, (_, since))| *since)?;
        let due = *since + DEPARTURE_GRACE;
        if now >= due {
            self.fail(error::rank_lost(peer, cause.clone()), true);
        }
        Some(due)
    }

    pub(super) fn check_deadlines(&mut self) {
        let now = self.services.clock.now();
        if self.watch.close_by.is_some_and(|moment| moment <= now) && self.is_busy() {
            return self.fail(Error::Closed, true);
        }
        if self.watch.earliest_deadline.is_none_or(|deadline| now < deadline) {
            return;
        }
        let queued = self.queue.iter().filter_map(|turn| match turn {
            Turn::Call(.., ticket) => Some(ticket),
            Turn::Refused(_) => None,
        });
        let tickets = self.running.iter().chain(queued).chain(self.tagged.tickets());
        let first =
            tickets.filter(|ticket| ticket.deadline().is_some()).min_by_key(|t| t.deadline());
        self.watch.earliest_deadline = first.and_then(Ticket::deadline);
        if let Some(late) = first.filter(|_| self.watch.earliest_deadline <= Some(now)) {
            self.fail(self.timeout_of(late), true);
        }
    }

    fn timeout_of(&self, late: &Ticket) -> Error {
        let is_tagged = self.tagged.tickets().any(|ticket| std::ptr::eq(ticket, late));
        let is_running = self.running.as_ref().is_some_and(|ticket| std::ptr::eq(ticket, late));
        let call = if is_running { self.running_call() } else { late.kind.to_string() };
        let waiting_for = if is_tagged {
            self.job_ranks(self.tagged.waits())
        } else {
            self.job_ranks(self.collectives.waits())
        };
        let (rank, after) = (self.services.fabric.rank, late.timeout.unwrap_or_default());
        error::timeout(rank, call, after, waiting_for.into_iter().collect())
    }
}
