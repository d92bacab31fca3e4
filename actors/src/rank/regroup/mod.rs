//! The survivors of a group agree on who they are. This is the protocol alone, with no I/O.
//!
//! It is Paxos with a rotating leader: round `r` is led by member `r % n`. A rank joins the round
//! of the first leader that it does not suspect, and so promises to ignore earlier rounds. The
//! leader waits until each member has joined or is suspected. It proposes what an earlier round may
//! already have decided, or else the ranks that joined, and decides once a quorum has accepted. Two
//! majorities share a rank, so two rounds cannot decide differently.
//!
//! A change of the job's membership is the same vote. A rank that leaves takes part, and so shrinks the next
//! quorum. A joiner is first only invited. In the change after that it takes part without counting, and becomes a
//! member if it has shown up, so its death never costs the job its majority.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rankwise_engine::transport::mesh::Joiner;
use serde::{Deserialize, Serialize};

/// What the survivors agree on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survivors {
    /// Their ranks in the job, in the old group's order.
    pub members: Arc<[usize]>,
    /// How many of the old group's collectives all of them completed.
    pub completed: u64,
    /// The ranks that took part only to leave.
    pub left: Vec<usize>,
    /// The last of `members` are these, which are not yet members of the job.
    pub invited: Vec<Joiner>,
}

/// What a rank wants of a change of the job's membership.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChangeRequest {
    /// Whether it wants to leave.
    pub is_leaving: bool,
    /// The processes that wait at it.
    pub joiners: Vec<Joiner>,
    /// The first rank that has not been given out, on which all members agree.
    pub next_rank: usize,
}

/// What a rank brings to a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    completed: u64,
    request: ChangeRequest,
    /// The last proposal that it accepted, and that proposal's round.
    accepted: Option<(u64, Survivors)>,
}

/// The protocol's messages. The numbers are rounds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Vote {
    /// This round is open. From its leader, it also means that the leader takes part.
    Invite(u64),
    /// A rank joins a round.
    Join(u64, Report),
    /// The leader's proposal.
    Propose(u64, Survivors),
    /// A rank accepts it.
    Accept(u64),
    /// Only these ranks joined, which are too few.
    TooFew(u64, Vec<usize>),
    /// The outcome, which holds for good.
    Decided(Survivors),
}

/// How long and for how many a rank waits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// The fewest ranks that may go on.
    pub(crate) quorum: usize,
    /// A living member that has not joined by this moment is left out.
    pub(crate) gather_until: Duration,
    /// The time that a message and its answer may take.
    pub(crate) round_trip: Duration,
    /// How long after asking, or after a leader has shown itself, a rank gives up.
    pub(crate) patience: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Ending {
    Decided(Survivors),
    TooFew(Vec<usize>),
    NoAgreement,
}

/// One rank's part. It must be kept after it has ended without a decision, since its promises hold.
pub(super) struct Agreement {
    members: Arc<[usize]>,
    /// Only this many of the members lead and count, from the first on.
    voters: usize,
    rank: usize,
    own: Report,
    terms: Terms,
    give_up_at: Duration,
    suspected: BTreeSet<usize>,
    round: u64,
    /// When waiting in this round ends: for the members if we lead, and else for an invitation.
    wait_until: Option<Duration>,
    joined: BTreeMap<usize, Report>,
    proposal: Option<(Survivors, BTreeSet<usize>)>,
    pub(super) ending: Option<Ending>,
    /// Votes to send. Those for this rank must be passed back in.
    pub(super) outbox: Vec<(usize, Vote)>,
}

impl Agreement {
    pub(super) fn new(
        (members, voters): (Arc<[usize]>, usize),
        rank: usize,
        (completed, request): (u64, ChangeRequest),
        terms: Terms,
    ) -> Self {
        Self {
            members,
            voters,
            rank,
            own: Report { completed, request, accepted: None },
            terms,
            give_up_at: Duration::MAX,
            suspected: BTreeSet::new(),
            round: 0,
            wait_until: None,
            joined: BTreeMap::new(),
            proposal: None,
            ending: None,
            outbox: Vec::new(),
        }
    }

    /// Takes part, or does so again after an attempt that came to no decision.
    pub(super) fn start(&mut self, terms: Terms, lost: &BTreeSet<usize>, now: Duration) {
        let is_again = self.ending.take().is_some();
        (self.terms, self.give_up_at) = (terms, now.saturating_add(terms.patience));
        self.suspected = lost.iter().copied().filter(|&rank| rank != self.rank).collect();
        self.enter_first_hopeful(self.round + u64::from(is_again), now);
    }

    fn leader_of(&self, round: u64) -> usize {
        self.members[(round % self.voters as u64) as usize]
    }

    fn is_voter(&self, rank: usize) -> bool {
        !self.members[self.voters..].contains(&rank)
    }

    fn is_leader(&self) -> bool {
        self.leader_of(self.round) == self.rank
    }

    /// The ranks whose death this one must hear of.
    pub(super) fn awaited(&self) -> impl Iterator<Item = usize> {
        // A lost host takes many leaders with it, which would be slow to find out one by one.
        const NEXT_LEADERS: usize = 16;
        let count = if self.is_leader() { usize::MAX } else { NEXT_LEADERS + self.suspected.len() };
        let leaders = (self.round..).take(self.voters).map(|round| self.leader_of(round));
        let ranks = leaders.chain(self.members[self.voters..].iter().copied());
        ranks.filter(|rank| !self.suspected.contains(rank) && self.ending.is_none()).take(count)
    }

    fn enter_first_hopeful(&mut self, from: u64, now: Duration) {
        let mut rounds = (from..).take(self.voters);
        match rounds.find(|&round| !self.suspected.contains(&self.leader_of(round))) {
            Some(round) => self.enter(round, now),
            None => self.ending = Some(Ending::NoAgreement),
        }
    }

    fn enter(&mut self, round: u64, now: Duration) {
        (self.round, self.proposal) = (round, None);
        self.wait_until = Some(self.terms.gather_until.max(now + self.terms.round_trip));
        self.joined.clear();
        if self.is_voter(self.rank) {
            self.join();
        }
        if self.is_leader() {
            self.tell(self.members.clone().iter(), &Vote::Invite(round));
        }
    }

    fn join(&mut self) {
        self.outbox.push((self.leader_of(self.round), Vote::Join(self.round, self.own.clone())));
    }

    /// Whether a leader could have proposed it: some of the members in their order, and then the next ranks.
    fn is_sound(&self, Survivors { members, invited, .. }: &Survivors) -> bool {
        let Some(kept) = members.len().checked_sub(invited.len()) else { return false };
        let (mut known, new_ranks) =
            (self.members.iter(), (self.own.request.next_rank..).take(invited.len()));
        members[..kept].iter().all(|rank| known.any(|it| it == rank))
            && members[kept..].iter().copied().eq(new_ranks)
            && (invited.is_empty() || kept > 0 && self.voters == self.members.len())
    }

    fn tell<'a>(&mut self, ranks: impl Iterator<Item = &'a usize>, vote: &Vote) {
        self.outbox.extend(ranks.map(|&rank| (rank, vote.clone())));
    }

    pub(super) fn suspect(&mut self, rank: usize, now: Duration) {
        if rank != self.rank && self.ending.is_none() {
            self.suspected.insert(rank);
            self.joined.remove(&rank);
            self.advance(now);
        }
    }

    pub(super) fn receive(&mut self, from: usize, vote: Vote, now: Duration) {
        let is_unsound =
            matches!(&vote, Vote::Propose(_, it) | Vote::Decided(it) if !self.is_sound(it));
        if self.ending.is_some() || !self.members.contains(&from) || is_unsound {
            return;
        }
        self.suspected.remove(&from);
        if let Vote::Invite(round) | Vote::Join(round, _) = vote
            && round > self.round
        {
            self.enter(round, now);
        }
        match vote {
            Vote::Invite(round)
                if round == self.round && from == self.leader_of(round) && !self.is_leader() =>
            {
                // The leader may have asked much later, and its own wait has only begun.
                (self.wait_until, self.give_up_at) =
                    (None, now.saturating_add(self.terms.patience));
                // A joiner only answers, which shows that the members can reach it.
                if !self.is_voter(self.rank) {
                    self.join();
                }
            }

            // A leader of an earlier round would wait for us in vain.
            Vote::Invite(round) | Vote::Join(round, _) if round < self.round => {
                self.outbox.push((from, Vote::Invite(self.round)));
            }
            Vote::Join(_, report) if self.is_leader() => {
                self.joined.insert(from, report);
                let proposal =
                    self.proposal.iter().map(|(p, _)| Vote::Propose(self.round, p.clone()));
                self.outbox.extend(proposal.map(|late| (from, late)));
            }
            Vote::Propose(round, survivors) if round == self.round => {
                self.own.accepted = Some((round, survivors));
                self.outbox.push((from, Vote::Accept(round)));
            }
            Vote::Accept(round) if round == self.round && self.is_voter(from) => {
                self.proposal.iter_mut().for_each(|(_, accepted_by)| accepted_by.extend([from]));
            }
            Vote::TooFew(round, ranks) if round == self.round => {
                self.ending = Some(Ending::TooFew(ranks))
            }
            Vote::Decided(survivors) => self.ending = Some(Ending::Decided(survivors)),
            _ => {}
        }
        self.advance(now);
    }

    /// Does whatever has become due.
    pub(super) fn advance(&mut self, now: Duration) {
        let has_waited = self.wait_until.is_some_and(|until| now >= until);
        let leader = self.leader_of(self.round);
        if self.ending.is_some() {
            return;
        }
        if now >= self.give_up_at {
            self.ending = Some(Ending::NoAgreement);
        } else if leader == self.rank {
            self.lead(has_waited, now);
        } else if has_waited || self.suspected.contains(&leader) {
            self.suspected.insert(leader);
            self.enter_first_hopeful(self.round + 1, now);
        }
    }

    fn lead(&mut self, has_waited: bool, now: Duration) {
        let quorum = self.terms.quorum;
        if let Some((survivors, accepted_by)) = &self.proposal {
            let is_open = |&&rank: &&usize| self.is_voter(rank) && !accepted_by.contains(&rank);
            let may_accept = self.joined.keys().filter(is_open).count();
            if accepted_by.len() >= quorum {
                let decided = Vote::Decided(survivors.clone());
                self.tell(self.members.clone().iter(), &decided);
                self.proposal = None;
                self.receive(self.rank, decided, now);
            } else if accepted_by.len() + may_accept < quorum {
                self.enter(self.round + self.voters as u64, now);
            }
            return;
        }
        let is_known = |rank| self.joined.contains_key(rank) || self.suspected.contains(rank);
        if !self.joined.contains_key(&self.rank)
            || !(has_waited || self.members.iter().all(is_known))
        {
            return;
        }
        let joined: Vec<_> =
            self.members.iter().copied().filter(|r| self.joined.contains_key(r)).collect();
        let voters = Vec::from_iter(joined.iter().copied().filter(|&rank| self.is_voter(rank)));
        if voters.len() < quorum {
            self.tell(joined.iter(), &Vote::TooFew(self.round, voters.clone()));
            self.ending = Some(Ending::TooFew(voters));
            return;
        }
        let earlier = self.joined.values().filter_map(|report| report.accepted.as_ref());
        let survivors = match earlier.max_by_key(|(round, _)| round) {
            Some((_, survivors)) => survivors.clone(),
            None => self.fresh_proposal(&joined),
        };
        self.tell(joined.iter(), &Vote::Propose(self.round, survivors.clone()));
        self.proposal = Some((survivors, BTreeSet::new()));
    }

    /// Leaving waits while joiners are invited, so that some voter is there to make them members.
    fn fresh_proposal(&self, joined: &[usize]) -> Survivors {
        let completed = self.joined.values().map(|report| report.completed).min().unwrap_or(0);
        let mut invited = Vec::new();
        if self.voters == self.members.len() {
            invited.extend(self.joined.values().flat_map(|it| it.request.joiners.iter().cloned()));
        }
        let is_leaving = |rank: &usize| invited.is_empty() && self.joined[rank].request.is_leaving;
        let (left, staying): (Vec<_>, Vec<_>) = joined.iter().copied().partition(is_leaving);
        let new_ranks = (self.own.request.next_rank..).take(invited.len());
        Survivors {
            members: staying.into_iter().chain(new_ranks).collect(),
            completed,
            left,
            invited,
        }
    }
}
