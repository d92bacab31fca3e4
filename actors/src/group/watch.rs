//! Turns whatever keeps a call from finishing into an error: a peer that is gone, has failed, or
//! has made another call.

use std::collections::{BTreeMap, BTreeSet};
use std::task;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use rankwise_engine::Error;
use rankwise_engine::call::{Difference, list_difference};
use rankwise_engine::error::{self, Departure};
use rankwise_engine::executor::{Cause, Fault, Wait};
use rankwise_engine::transport::LinkError;

use super::GroupState;
use super::deadlines::earliest;
use crate::rank::RankMessage;
use crate::rank::protocol::{Claim, Failure, Notice};

/// A waiting call probes its peers within this time.
const PROBE_DELAY: Duration = Duration::from_millis(50);
/// A rank often goes because another failed. Its departure is blamed only if no such news, and
/// none of its last data, comes within this time.
pub(super) const DEPARTURE_GRACE: Duration = Duration::from_millis(100);

/// A closed link waits for a better cause for this many tenths of the heartbeat time-out, in which
/// a silent peer is found. They are counted, since a rank that was stopped has yet to read its news.
const LINK_PATIENCE: u32 = 15;

struct ClosedLink {
    /// The error if none comes.
    verdict: Error,
    next_look: Duration,
    looks_left: u32,
}

struct Departed {
    cause: Departure,
    since: Duration,
    is_sudden: bool,
}

/// Peers are ranks of the job here.
#[derive(Default)]
pub(super) struct Watch {
    timer: Option<(Duration, BoxFuture<'static, ()>)>,
    /// Whether the calls have moved since peers were last probed.
    pub(super) has_changed: bool,
    /// When they were last seen to have moved.
    still_since: Duration,
    /// The peers that know the running collective's signature, and those that owe us news.
    have_claim: BTreeSet<usize>,
    owe_news: BTreeSet<usize>,
    /// Whether the rank actor has been told of peers to watch.
    is_awaiting: bool,
    /// The link that closed first, or the library that failed.
    closed_link: Option<ClosedLink>,
    /// Peers' claims about collectives that have not started here.
    claims: BTreeMap<usize, Claim>,
    departed: BTreeMap<usize, Departed>,
    /// The earliest failure that another rank has told of.
    coming_failure: Option<Failure>,
    /// A lane that has met a fault only waits to learn the cause.
    pub(super) collective_is_blocked: bool,
    pub(super) tagged_is_blocked: bool,
}

impl Watch {
    /// Whether a peer has said something about a collective that is still to start.
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        !self.claims.is_empty() || self.coming_failure.is_some()
    }

    pub(super) fn timer_due(&self) -> Option<Duration> {
        self.timer.as_ref().map(|(due, _)| *due)
    }
}

impl GroupState {
    pub(super) fn job_ranks(&self, waits: impl Iterator<Item = Wait>) -> BTreeSet<usize> {
        waits.map(|wait| self.shared.membership.members[wait.peer()]).collect()
    }

    fn awaited(&self) -> BTreeSet<usize> {
        self.job_ranks(self.collectives.waits().chain(self.tagged.waits()))
    }

    /// The running collective, as errors name it.
    pub(super) fn running_call(&self) -> String {
        let Some(signature) = self.collectives.signature() else { return "a call".to_owned() };
        let name = signature.name.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
        format!("{} #{}{name}", signature.kind, self.sequence)
    }

    fn fail_mismatch(&mut self, call: String, peer: usize, difference: Difference) {
        let Difference { field, values: [ours, theirs] } = difference;
        let sides = [(self.services.fabric.rank, ours), (peer, theirs)];
        self.fail(error::mismatch(call, field, sides), true);
    }

    pub(super) fn link_error(&self, peer: usize, reason: &str) -> Error {
        error::system(
            format!("use the link between ranks {} and {peer}", self.services.fabric.rank),
            reason,
        )
    }

    fn await_cause(&mut self, verdict: Error) {
        let next_look = self.services.machine.now();
        self.watch.closed_link.get_or_insert(ClosedLink {
            verdict,
            next_look,
            looks_left: LINK_PATIENCE,
        });
    }

    /// A call has ended, so the peers that it waited for need no more heartbeats.
    #[inline]
    pub(super) fn on_answer(&mut self) {
        if std::mem::take(&mut self.watch.is_awaiting) {
            self.services
                .rank
                .do_send(RankMessage::Awaiting(self.shared.membership.id, BTreeSet::new()));
        }
    }

    pub(super) fn tell(&self, peer: usize, notice: Notice) {
        self.services.rank.do_send(RankMessage::Tell {
            group: self.shared.membership.id,
            peer,
            notice,
        });
    }

    pub(super) fn on_start(&mut self) {
        if !self.watch.have_claim.is_empty() {
            self.watch.have_claim.clear();
        }
        if !self.watch.claims.is_empty() {
            self.compare_claims();
        }
        self.fail_if_due();
    }

    pub(super) fn on_fault(&mut self, Fault { peer, cause }: Fault) {
        let peer = self.shared.membership.members[peer];
        match cause {
            Cause::OtherCall => self.probe(peer),
            Cause::Link(LinkError::Closed) => {
                self.await_cause(
                    self.link_error(peer, "it was closed, although both ranks are alive"),
                );
                self.probe(peer);
            }
            Cause::Link(LinkError::Broken(reason)) => {
                self.fail(self.link_error(peer, &reason), true)
            }
            Cause::WorkError(failure) if failure.may_be_remote => self.await_cause(failure.error),
            Cause::WorkError(failure) => {
                let cause = Departure::Aborted(failure.error.to_string());
                self.fail_telling(
                    failure.error,
                    error::rank_lost(self.services.fabric.rank, cause),
                    true,
                );
            }
            Cause::Differs(call, difference) => self.fail_mismatch(call, peer, *difference),
        }
    }

    pub(super) fn on_notice(&mut self, peer: usize, notice: Notice) {
        match notice {
            Notice::Probe(None) | Notice::RollCall | Notice::Vote(_) => {}
            Notice::AskWritten(lane) => self.tell_written(peer, lane),
            Notice::Written(lane, bytes) => self.on_written(peer, lane, bytes),
            Notice::Present(presence) => self.on_presence(peer, presence),
            Notice::Probe(Some(claim)) => {
                self.watch.claims.insert(peer, claim);
                self.compare_claims();
            }
            Notice::Failed(failure) => {
                if self
                    .watch
                    .coming_failure
                    .as_ref()
                    .is_none_or(|coming_failure| failure.sequence < coming_failure.sequence)
                {
                    self.watch.coming_failure = Some(failure);
                }
            }
            Notice::WantRound(round) => self.shared.news.want_round(round),
            Notice::Offer(offer) => self.shared.news.offer((peer, offer)),
            Notice::Left => self.on_departure(peer, Departure::Left, false),
        }
    }

    pub(super) fn on_departure(&mut self, peer: usize, cause: Departure, is_sudden: bool) {
        if !self.shared.membership.members.contains(&peer) {
            return;
        }
        let first =
            Departed { cause: cause.clone(), since: self.services.machine.now(), is_sudden };
        let known = self.watch.departed.entry(peer).or_insert(first);
        known.is_sudden |= is_sudden;
        if cause == Departure::Left {
            known.cause = cause;
        }
        self.shared.news.set_departure(peer, Some((known.cause.clone(), known.is_sudden)));
    }

    pub(super) fn on_return(&mut self, peer: usize) {
        self.watch.departed.retain(|&rank, known| rank != peer || known.cause == Departure::Left);
        if !self.watch.departed.contains_key(&peer) {
            self.shared.news.set_departure(peer, None);
        }
    }

    /// Fails the group if another rank has, unless a collective from before that is still to end.
    #[inline]
    pub(super) fn fail_if_due(&mut self) {
        let sequence = self.sequence;
        if let Some(coming_failure) =
            self.watch.coming_failure.take_if(|coming_failure| coming_failure.sequence <= sequence)
        {
            self.fail(coming_failure.error, false);
        }
    }

    fn compare_claims(&mut self) {
        let Some(own) = self.claim() else { return };
        let (members, sequence) = (self.shared.membership.members.clone(), self.sequence);
        let due = self.watch.claims.extract_if(.., |_, claim| claim.sequence <= sequence);
        for (peer, claim) in Vec::from_iter(due.filter(|(_, claim)| claim.sequence == sequence)) {
            let difference = match &claim.members {
                Some(theirs) => list_difference("order of members", &members, theirs),
                None if claim.order == own.order => own.signature.difference(&claim.signature),
                None => {
                    // The peer cannot finish this call, and names the difference once it has our list.
                    let listed = Claim { members: Some(members.clone()), ..own.clone() };
                    self.tell(peer, Notice::Probe(Some(listed)));
                    None
                }
            };
            if let Some(difference) = difference {
                return self.fail_mismatch(format!("call #{sequence}"), peer, difference);
            }
        }
    }

    fn claim(&self) -> Option<Claim> {
        Some(Claim {
            sequence: self.sequence,
            signature: self.collectives.signature()?.clone(),
            order: self.collectives.members_digest(),
            members: None,
        })
    }

    pub(super) fn probe(&mut self, peer: usize) {
        let claim = self.claim().filter(|_| self.watch.have_claim.insert(peer));
        if self.watch.owe_news.insert(peer) || claim.is_some() {
            self.tell(peer, Notice::Probe(claim));
        }
    }

    /// Does what is due for calls that cannot move, and sets a timer for what is due next.
    pub(super) fn keep_watch(&mut self, task: &mut task::Context<'_>) {
        self.fail_if_due();
        while self.is_busy() {
            let now = self.services.machine.now();
            // Later looks only keep the stats of a stuck group up to date.
            let pause = if self.watch.has_changed {
                PROBE_DELAY
            } else {
                self.services.heartbeat_timeout / 10
            };
            let due = [
                self.blame_departed(now),
                self.blame_link(now),
                Some(now + pause),
                self.deadlines.next(),
            ];
            let Some(due) = earliest(due) else { return };
            // A timer that is set too early only costs a look, and saves setting one for each call.
            let timer = match &mut self.watch.timer {
                Some((moment, timer)) if *moment <= due => timer,
                stale => &mut stale.insert((due, self.services.machine.sleep_until(due))).1,
            };
            if timer.poll_unpin(task).is_pending() {
                return;
            }
            self.end_wait();
            self.begin_wait(now);
            if self.watch.has_changed {
                self.watch.still_since = now;
            }
            (self.watch.timer, self.watch.has_changed) = (None, false);
            let awaited = self.awaited();
            awaited.iter().for_each(|&peer| self.probe(peer));
            self.services.rank.do_send(RankMessage::Awaiting(self.shared.membership.id, awaited));
            self.watch.is_awaiting = true;
            self.look_for_dead_links(now);
            self.check_deadlines();
        }
    }

    /// Fails the group if it waits for a rank that is long gone, or says when it will.
    fn blame_departed(&mut self, now: Duration) -> Option<Duration> {
        if self.watch.departed.is_empty() {
            return None;
        }
        let Watch { collective_is_blocked, tagged_is_blocked, .. } = self.watch;
        let collective =
            self.collectives.waits().filter(|_| !self.collectives.is_past_check()).map(|wait| {
                (wait, !collective_is_blocked && self.collectives.is_on_the_wire(wait))
            });
        let tagged = self
            .tagged
            .waits()
            .map(|wait| (wait, !tagged_is_blocked && self.tagged.is_on_the_wire(wait)));
        let blamed = collective.chain(tagged).filter_map(|(wait, is_on_the_wire)| {
            let peer = self.shared.membership.members[wait.peer()];
            let Departed { cause, since, .. } = self.watch.departed.get(&peer)?;
            // A rank may finish and go while a slow network still carries its last bytes.
            let may_come = is_on_the_wire && !matches!(cause, Departure::Silent(_));
            let due = match may_come {
                true if self.watch.has_changed => return None,
                true => self.watch.still_since.max(*since) + self.services.heartbeat_timeout,
                false => *since + DEPARTURE_GRACE,
            };
            Some((due, peer, cause))
        });
        // A collective needs every member, so one that stands still need not wait for a dead rank itself.
        let has_collective = self.running.is_some() || !self.in_flight.is_empty();
        let stands_still = has_collective && !self.watch.has_changed;
        let dead = self.watch.departed.iter().filter(|(_, known)| known.is_sudden && stands_still);
        let dead = dead.map(|(&peer, known)| (known.since + DEPARTURE_GRACE, peer, &known.cause));
        let (due, peer, cause) = blamed.chain(dead).min_by_key(|(due, ..)| *due)?;
        if now >= due {
            self.fail(error::rank_lost(peer, cause.clone()), true);
        }
        Some(due)
    }

    /// Something between two living ranks can cut a link, and then no other news ever comes.
    fn blame_link(&mut self, now: Duration) -> Option<Duration> {
        let link = self.watch.closed_link.as_mut()?;
        let due = link.next_look;
        if now < due {
            return Some(due);
        }
        let Some(looks_left) = link.looks_left.checked_sub(1) else {
            let verdict = link.verdict.clone();
            self.fail(verdict, true);
            return None;
        };
        (link.looks_left, link.next_look) =
            (looks_left, now + self.services.heartbeat_timeout / 10);
        Some(link.next_look)
    }
}
