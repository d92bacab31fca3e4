//! Finds a data link that silently drops its packets while the control links work.
//!
//! A rank that waits long for data asks the peer how much it has written. If that stays more than has come, the
//! link is dead. Answers are counted instead of time, so a cut of all links or a stopped rank proves nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_engine::executor::Wait;
use rankwise_engine::transport::{Lane, Links};

use super::GroupState;
use crate::rank::protocol::Notice;

/// The questions are a tenth of the heartbeat time-out apart, and the verdict comes one tenth after the last.
const ANSWERS: u32 = 7;

/// The links that bring no data, by their peer in the group.
pub(super) type Starved = BTreeMap<(usize, Lane), Suspect>;

pub(super) struct Suspect {
    received: u64,
    next_question: Duration,
    /// While an answer is due, how many more periods pass before it is taken for lost and asked for again.
    awaits_answer: Option<u32>,
    /// How many answers in a row have been more than `received`.
    missing_data: u32,
}

impl GroupState {
    fn links(&mut self, lane: Lane) -> &mut Links {
        match lane {
            Lane::Collective => self.collectives.links(),
            Lane::Tagged => self.tagged.links(),
        }
    }

    fn place_of(&self, job_rank: usize) -> Option<usize> {
        self.shared.membership.members.iter().position(|&member| member == job_rank)
    }

    /// The calls must have been stepped since the last look.
    pub(super) fn look_for_dead_links(&mut self, now: Duration) {
        let of_collective = self.collectives.waits().map(|wait| (wait, Lane::Collective));
        let waits = of_collective.chain(self.tagged.waits().map(|wait| (wait, Lane::Tagged)));
        let mut before = std::mem::take(&mut self.starved);
        let next_question = now + self.services.heartbeat_timeout / 10;
        for (wait, lane) in Vec::from_iter(waits) {
            let Wait::Receiving(peer) = wait else { continue };
            let Some(received) = self.links(lane).take_starved(peer) else { continue };
            let known = before.remove(&(peer, lane)).filter(|it| it.received == received);
            let mut suspect = known.unwrap_or(Suspect {
                received,
                next_question,
                awaits_answer: None,
                missing_data: 0,
            });
            let job_rank = self.shared.membership.members[peer];
            if suspect.missing_data >= ANSWERS {
                let reason = "its data does not arrive, although both ranks are alive; a firewall may be dropping it";
                return self.fail(self.link_error(job_rank, reason), true);
            }
            if suspect.next_question <= now {
                suspect.next_question = next_question;
                let periods_left = suspect.awaits_answer.and_then(|left| left.checked_sub(1));
                if periods_left.is_none() {
                    self.tell(job_rank, Notice::AskWritten(lane));
                }
                suspect.awaits_answer = periods_left.or(Some(ANSWERS));
            }
            self.starved.insert((peer, lane), suspect);
        }
    }

    pub(super) fn tell_written(&mut self, job_rank: usize, lane: Lane) {
        let Some(peer) = self.place_of(job_rank) else { return };
        let written = self.links(lane).written(peer);
        self.tell(job_rank, Notice::Written(lane, written));
    }

    pub(super) fn on_written(&mut self, job_rank: usize, lane: Lane, written: u64) {
        let suspect = self.place_of(job_rank).and_then(|peer| self.starved.get_mut(&(peer, lane)));
        if let Some(suspect) = suspect.filter(|it| it.awaits_answer.is_some()) {
            suspect.awaits_answer = None;
            suspect.missing_data =
                if written > suspect.received { suspect.missing_data + 1 } else { 0 };
        }
    }
}
