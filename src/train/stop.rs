//! How the ranks agree on one step to stop after, when any of them is asked to.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::FutureExt;
use rankwise_engine::error;

use crate::{Group, Pending, ReduceOp, Result};

pub(super) struct Stop {
    pub(super) is_asked: Arc<AtomicBool>,
    /// All ranks, outside the order of their other calls.
    group: Group,
    /// How many steps a rank may be ahead of another, if that is bounded.
    lead: Option<u64>,
    votes: VecDeque<Pending<Vec<bool>>>,
    /// Among asynchronous ranks, once it is agreed.
    last_step: Option<usize>,
}

impl Stop {
    pub(super) fn new(group: Group, lead: Option<u64>) -> Self {
        group.set_label("preemption");
        let group = group.between_hosts();
        // A rank may be far behind, and it is not this call that should time out on it.
        let group = if lead == Some(0) { group } else { group.idling() };
        Self { is_asked: Arc::default(), group, lead, votes: VecDeque::new(), last_step: None }
    }

    pub(super) fn abort(&self, reason: impl std::fmt::Display) {
        self.group.abort(reason);
    }

    pub(super) fn is_asked_here(&self) -> bool {
        self.is_asked.load(Ordering::Relaxed)
    }

    /// Tells all ranks of a failure that even asynchronous ones must not outlive.
    pub(super) fn veto(&self, reason: impl std::fmt::Display) {
        self.group.fail(error::refused(self.group.job_rank(), "to go on", reason));
    }

    /// Whether this rank is asked to stop, and whether it goes on without waiting for the result.
    fn vote(&mut self, goes_on: bool) {
        let vote = vec![self.is_asked_here(), goes_on];
        self.votes.push_back(self.group.all_reduce_when_room(vote, ReduceOp::Or));
    }

    /// Whether all ranks stop after this step. It makes none wait longer than the strategy does, except
    /// where they are about to meet anyway.
    pub(super) fn is_due(&mut self, step: usize, will_meet: bool) -> Result<bool> {
        let Some(lead) = self.lead else { return self.is_due_at_any_pace(step, will_meet) };
        self.vote(true);
        let is_old_enough = self.votes.len() as u64 > lead;
        let mut is_due = self
            .votes
            .pop_front_if(|_| is_old_enough)
            .map_or(Ok(false), |it| it.wait().map(|it| it[0]))?;
        while let Some(vote) = self.votes.pop_front_if(|_| is_due || will_meet) {
            is_due |= vote.wait()?[0];
        }
        Ok(is_due)
    }

    /// One vote runs at a time. Once one says stop, all go on to the step of the furthest. A rank that
    /// is to meet the others keeps voting until all are there, since they may need it to stop.
    fn is_due_at_any_pace(&mut self, step: usize, will_meet: bool) -> Result<bool> {
        while self.last_step.is_none() {
            if self.votes.is_empty() {
                self.vote(!will_meet);
            }
            let ended = self.votes.front_mut().and_then(FutureExt::now_or_never);
            let Some(vote) = self.votes.pop_front_if(|_| ended.is_some() || will_meet) else {
                break;
            };
            let result = ended.unwrap_or_else(|| vote.wait())?;
            if result[0] {
                let mut furthest = [step as u64];
                self.group.blocking().all_reduce(&mut furthest, ReduceOp::Max)?;
                self.last_step = Some(furthest[0] as usize);
            } else if !will_meet {
                self.vote(true);
                break;
            } else if !result[1] {
                break;
            }
        }
        Ok(self.last_step == Some(step))
    }
}
