//! The rank actor's part in a regroup: it feeds each [`Agreement`], and answers its caller.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rankwise_engine::error::{self, Ranks};
use rankwise_engine::pending::Promise;
use rankwise_engine::transport::GroupId;
use rankwise_engine::{Error, Result};

use super::RankActor;
use super::overlay::DIRECT_UP_TO;
use super::protocol::{Notice, Relayed};
use super::regroup::{Agreement, ChangeRequest, Ending, Survivors, Terms, Vote};

/// A caller's wish to go on with the survivors of a group.
pub struct RegroupRequest {
    /// The fewest ranks that may go on.
    pub quorum: usize,
    /// How long to wait for members that are alive but have not asked to regroup.
    pub wait: Duration,
    /// For a change of the job's membership, how many of the ranks vote, and this one's request.
    pub change: Option<Box<(usize, ChangeRequest)>>,
    /// Gets the outcome, on the control thread.
    pub reply: Box<dyn FnOnce(Result<Survivors>) + Send>,
}

#[derive(Default)]
struct Attempt {
    /// `None` until this rank asks to regroup. Votes wait for that.
    agreement: Option<Agreement>,
    early: Vec<(usize, Vote)>,
    /// Resolved by the first of those.
    awaiting_vote: Option<Promise<()>>,
    request: Option<RegroupRequest>,
    group_size: usize,
    is_group_closed: bool,
}

#[derive(Default)]
pub(super) struct Recovery {
    attempts: BTreeMap<GroupId, Attempt>,
    /// Kept for good, so that a rank that wakes late learns that it was left out.
    decided: BTreeMap<GroupId, Survivors>,
}

impl Recovery {
    /// The ranks that regroups are waiting for: either those whose votes are relayed, or the others.
    pub(super) fn awaited(&self, is_relayed: bool) -> impl Iterator<Item = usize> {
        let attempts = self.attempts.values();
        let attempts = attempts.filter(move |it| (it.group_size > DIRECT_UP_TO) == is_relayed);
        attempts.flat_map(|attempt| &attempt.agreement).flat_map(Agreement::awaited)
    }

    /// Whether a vote about this group still has somewhere to go once the group is closed.
    pub(super) fn knows(&self, group: GroupId) -> bool {
        self.attempts.contains_key(&group) || self.decided.contains_key(&group)
    }

    pub(super) fn is_decided(&self, group: GroupId) -> bool {
        self.decided.contains_key(&group)
    }

    pub(super) fn await_vote(&mut self, group: GroupId, promise: Promise<()>) {
        match self.attempts.entry(group).or_default() {
            attempt if attempt.early.is_empty() => attempt.awaiting_vote = Some(promise),
            _ => promise.resolve(Ok(())),
        }
    }

    /// Forgets the group unless a caller waits. Gives the ranks whose votes will never be answered.
    pub(super) fn close(&mut self, group: GroupId) -> Vec<usize> {
        let Some(attempt) = self.attempts.get_mut(&group) else { return Vec::new() };
        attempt.is_group_closed = true;
        let unanswered = attempt.early.drain(..).map(|(peer, _)| peer).collect();
        if attempt.request.is_none() {
            self.attempts.remove(&group);
        }
        unanswered
    }
}

impl RankActor {
    pub(super) fn regroup(
        &mut self,
        group: GroupId,
        members: Arc<[usize]>,
        completed: u64,
        request: RegroupRequest,
    ) {
        let (rank, now) = (self.fabric.rank, self.machine.now());
        let attempt = self.recovery.attempts.get(&group);
        if self.recovery.decided.contains_key(&group)
            || attempt.is_some_and(|a| a.request.is_some())
        {
            return (request.reply)(Err(error::regroup("this rank has asked to already")));
        }
        // Every group that it went on with would fail at once.
        if let Some(error) = self.aborted.clone().filter(|_| request.change.is_some()) {
            return (request.reply)(Err(error));
        }
        let (voters, change) =
            request.change.as_deref().cloned().unwrap_or((members.len(), ChangeRequest::default()));
        let gather_until = now.saturating_add(request.wait);
        let terms = Terms {
            quorum: request.quorum,
            gather_until,
            // A relayed vote may need three tries.
            round_trip: self.heartbeat_timeout / if members.len() > DIRECT_UP_TO { 2 } else { 5 },
            // Time to find some leaders dead, one after another.
            patience: request.wait.saturating_add(3 * self.heartbeat_timeout),
        };
        let attempt = self.recovery.attempts.entry(group).or_default();
        (attempt.request, attempt.group_size) = (Some(request), members.len());
        let agreement = attempt.agreement.get_or_insert(Agreement::new(
            (members, voters),
            rank,
            (completed, change),
            terms,
        ));
        agreement.start(terms, &self.liveness.lost, now);
        attempt.early.drain(..).for_each(|(peer, vote)| agreement.receive(peer, vote, now));
        self.follow_up(group);
    }

    pub(super) fn on_vote(&mut self, peer: usize, group: GroupId, vote: Vote) {
        if let Some(survivors) = self.recovery.decided.get(&group) {
            let (size, answer) = (survivors.members.len(), Vote::Decided(survivors.clone()));
            let asker = (!matches!(vote, Vote::Decided(_))).then_some(peer);
            return self.send_vote(asker.into_iter().collect(), (group, size), answer);
        }
        let attempt = self.recovery.attempts.entry(group).or_default();
        match attempt.agreement.as_mut().filter(|_| attempt.request.is_some()) {
            Some(agreement) => agreement.receive(peer, vote, self.machine.now()),
            None => {
                attempt.early.push((peer, vote));
                attempt.awaiting_vote.take().into_iter().for_each(|it| it.resolve(Ok(())));
            }
        }
        self.follow_up(group);
    }

    fn send_vote(&mut self, peers: BTreeSet<usize>, (group, size): (GroupId, usize), vote: Vote) {
        match size {
            ..=DIRECT_UP_TO => self.tell(peers, group, Notice::Vote(vote)),
            _ => self.relay(peers, Relayed::Vote(group, vote)),
        }
    }

    /// Applies `change` to the agreement about one group, or about each.
    pub(super) fn update_agreements(
        &mut self,
        only: Option<GroupId>,
        change: impl Fn(&mut Agreement, Duration),
    ) {
        let groups = self.recovery.attempts.keys().copied();
        for group in Vec::from_iter(groups.filter(|&group| only.is_none_or(|only| only == group))) {
            let attempt = self.recovery.attempts.get_mut(&group);
            attempt
                .into_iter()
                .flat_map(|a| &mut a.agreement)
                .for_each(|a| change(a, self.machine.now()));
            self.follow_up(group);
        }
    }

    /// Sends the agreement's votes, and answers the caller if it has ended.
    fn follow_up(&mut self, group: GroupId) {
        let (rank, now) = (self.fabric.rank, self.machine.now());
        let Some(attempt) = self.recovery.attempts.get_mut(&group) else { return };
        let Some(agreement) = &mut attempt.agreement else { return };
        let mut outgoing = Vec::new();
        while !agreement.outbox.is_empty() {
            for (peer, vote) in std::mem::take(&mut agreement.outbox) {
                if peer == rank {
                    agreement.receive(rank, vote, now)
                } else {
                    outgoing.push((peer, vote))
                }
            }
        }
        let ended =
            agreement.ending.clone().and_then(|ending| Some((ending, attempt.request.take()?)));
        let (size, is_group_closed) = (attempt.group_size, attempt.is_group_closed);
        for alike in outgoing.chunk_by(|(_, one), (_, other)| one == other) {
            let peers = alike.iter().map(|(peer, _)| *peer).collect();
            self.send_vote(peers, (group, size), alike[0].1.clone());
        }

        let Some((ending, RegroupRequest { quorum, reply, change, .. })) = ended else { return };
        if let Ending::Decided(survivors) = &ending {
            self.recovery.decided.insert(group, survivors.clone());
            if change.is_some() && survivors.members.contains(&rank) {
                self.fabric.joiners.iter().for_each(|it| it.add_to_roster(&survivors.invited));
                self.liveness.set_members(&survivors.members, self.fabric.known_ranks());
            }
        }
        let size = change.map_or(size, |change| change.0);
        if is_group_closed || matches!(ending, Ending::Decided(_)) {
            self.recovery.attempts.remove(&group);
        }
        let too_few = |ranks: &[usize]| -> Error {
            error::regroup(format!(
                "only {} of {size} remained, and {quorum} are needed",
                Ranks(ranks)
            ))
        };
        reply(match ending {
            Ending::Decided(survivors) if survivors.left.contains(&rank) => Ok(survivors),
            Ending::Decided(survivors) if !survivors.members.contains(&rank) => {
                Err(error::regroup(format!(
                    "{} went on without rank {rank}",
                    Ranks(&survivors.members)
                )))
            }
            Ending::Decided(survivors)
                if survivors.members.len() + survivors.left.len() < quorum =>
            {
                Err(too_few(&survivors.members))
            }
            Ending::Decided(survivors) => Ok(survivors),
            Ending::TooFew(ranks) => Err(too_few(&ranks)),
            Ending::NoAgreement => Err(error::regroup("the survivors did not agree in time")),
        });
    }
}
