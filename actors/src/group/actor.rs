//! The group actor's state: its queue of calls, and how they end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, AsyncContext, Context, Handler};
use rankwise_engine::buffer::Job;
use rankwise_engine::call::CallKind;
use rankwise_engine::error::{self, Departure};
use rankwise_engine::executor::{Collectives, Direction, Transfer, Transfers};
use rankwise_engine::transport::Traffic;
use rankwise_engine::{Error, Result};

use super::deadlines::Deadlines;
use super::drive::Drive;
use super::meter::Meter;
use super::patience::Courtesy;
use super::watch::Watch;
use super::{GroupMessage, Posted, Shared, Ticket};
use crate::rank::protocol::Failure;
use crate::rank::{RankMessage, RegroupRequest, Services};
use crate::stats::Ending;

/// A place in the order of collectives.
pub(super) enum Turn {
    Call(Box<Posted>),
    Refused(Error),
}

pub(crate) struct GroupActor {
    pub(super) services: Services,
    pub(super) shared: Arc<Shared>,
    pub(super) meter: Meter,
    pub(super) collectives: Collectives,
    pub(super) tagged: Transfers<Ticket>,
    /// The collectives that have not started.
    pub(super) queue: VecDeque<Turn>,
    /// The one that has.
    pub(super) running: Option<Ticket>,
    /// The number of the running collective, or else of the next.
    pub(super) sequence: u64,
    pub(super) watch: Watch,
    pub(super) deadlines: Deadlines,
    pub(super) failed: Option<Error>,
    pub(super) is_closing: bool,
    /// Whether the last poll ended in the middle of its work, to give other tasks a turn.
    pub(super) has_yielded: bool,
    pub(super) courtesy: Courtesy,
}

impl GroupActor {
    pub(super) fn new(services: Services, shared: Arc<Shared>) -> Self {
        Self {
            collectives: Collectives::new(
                &services.fabric,
                services.backend.clone(),
                &shared.membership,
            ),
            tagged: Transfers::new(&services.fabric, services.backend.clone(), &shared.membership),
            queue: VecDeque::new(),
            running: None,
            sequence: 0,
            watch: Watch::default(),
            deadlines: Deadlines::default(),
            failed: None,
            is_closing: false,
            has_yielded: false,
            courtesy: Courtesy::default(),
            services,
            shared,
            meter: Meter::default(),
        }
    }

    /// Whether any call is unanswered.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.running.is_some()
            || !self.queue.is_empty()
            || !self.tagged.finished.is_empty()
            || (self.tagged.is_in_use() && self.tagged.tickets().next().is_some())
    }

    /// Starts the next collective if none is running, and says whether anything changed.
    pub(super) fn start_next(&mut self) -> bool {
        if self.running.is_some() || self.failed.is_some() {
            return false;
        }
        match self.queue.pop_front() {
            None => return false,
            Some(Turn::Refused(error)) => self.fail(error, true),
            Some(Turn::Call(posted)) => self.start_call(*posted),
        }
        true
    }

    #[inline(always)]
    fn start_call(&mut self, Posted { call, job, mut ticket }: Posted) {
        self.mark_start(&mut ticket);
        self.collectives.start(call, job, self.sequence);
        self.running = Some(ticket);
        self.on_start();
    }

    /// Answers the calls that are complete, and says whether there were any.
    pub(super) fn answer_finished(&mut self) -> bool {
        let mut answered = false;
        if let Some(job) = self.collectives.take_finished()
            && let Some(ticket) = self.running.take()
        {
            self.sequence += 1;
            self.answer(job, ticket, Ok(()));
            answered = true;
        }
        while let Some(Transfer { job, ticket }) = self.tagged.finished.pop() {
            self.answer(job, ticket, Ok(()));
            answered = true;
        }
        answered
    }

    #[inline(always)]
    fn answer(&mut self, job: Job, ticket: Ticket, outcome: Result<()>) {
        self.on_answer();
        let Ticket { kind, permit, span, entry, started, waited_before, .. } = ticket;
        let traffic = match kind {
            _ if started.is_none() => Traffic::default(),
            CallKind::Send => self.tagged.take_traffic(Direction::Send),
            CallKind::Receive => self.tagged.take_traffic(Direction::Receive),
            _ => self.collectives.take_traffic(),
        };
        let waited = started.map_or(Duration::ZERO, |_| self.meter.total - waited_before);
        let (ended, error) = (self.services.machine.now(), outcome.as_ref().err());
        entry.close(Ending { started, ended, waited, traffic, error });
        // Before the answer, so that the caller's next call finds the room.
        drop((permit, span));
        job.finish(outcome);
    }

    /// Ends the group, and answers every call with `error`.
    pub(super) fn fail(&mut self, error: Error, began_here: bool) {
        let rank = self.services.fabric.rank;
        let told = match &error {
            Error::Closed => error::rank_lost(rank, Departure::Left),
            Error::BlockingOnArbiter => error::refused(rank, "a call", &error),
            other => other.clone(),
        };
        self.fail_telling(error, told, began_here);
    }

    /// The same, with another error for the other members.
    pub(super) fn fail_telling(&mut self, error: Error, told: Error, began_here: bool) {
        if self.failed.is_some() {
            return;
        }
        self.failed = Some(error.clone());
        self.shared.set_failure(error.clone());
        self.show_running();
        self.end_wait();
        self.services.ledger.report_failure(&error);
        let failure = Failure { sequence: self.sequence, error: told };
        let group = self.shared.membership.id;
        self.services.rank.do_send(RankMessage::Failed { group, failure, began_here });

        self.answer_finished();
        let running = self.collectives.abandon(true).zip(self.running.take());
        let tagged =
            self.tagged.abandon(true).into_iter().map(|Transfer { job, ticket }| (job, ticket));
        let queued = std::mem::take(&mut self.queue).into_iter().filter_map(|turn| match turn {
            Turn::Call(posted) => Some((posted.job, posted.ticket)),
            Turn::Refused(_) => None,
        });
        for (job, ticket) in running.into_iter().chain(queued).chain(tagged) {
            self.answer(job, ticket, Err(error.clone()));
        }
    }

    fn note_new_call(&mut self, ticket: &Ticket) {
        self.deadlines.add(ticket.deadline());
        self.watch.has_changed = true;
    }

    fn regroup(&mut self, request: RegroupRequest) {
        let cause = Departure::Aborted("it has asked to regroup".to_owned());
        self.apply_doom();
        self.fail(error::rank_lost(self.services.fabric.rank, cause), true);
        let (group, members) = (self.shared.membership.id, self.shared.membership.members.clone());
        self.services.rank.do_send(RankMessage::Regroup {
            group,
            members,
            completed: self.sequence,
            request,
        });
    }

    fn close(&mut self, grace: Option<Duration>) {
        self.is_closing = true;
        if let Some(grace) = grace {
            self.deadlines.close_by(self.services.machine.now().saturating_add(grace));
        }
    }
}

impl Actor for GroupActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(Drive);
    }
}

/// Handlers only take note. [`Drive`] is polled right after them, and does the work.
impl Handler<Box<Posted>> for GroupActor {
    type Result = ();

    fn handle(&mut self, posted: Box<Posted>, _: &mut Context<Self>) {
        if let Some(error) = &self.failed {
            return self.answer(posted.job, posted.ticket, Err(error.clone()));
        }
        self.note_new_call(&posted.ticket);
        if self.running.is_none() && self.queue.is_empty() {
            self.start_call(*posted);
        } else {
            self.queue.push_back(Turn::Call(posted));
        }
    }
}

impl Handler<GroupMessage> for GroupActor {
    type Result = ();

    fn handle(&mut self, message: GroupMessage, _: &mut Context<Self>) {
        match (message, self.failed.clone()) {
            (GroupMessage::Regroup(request), _) => self.regroup(request),
            (GroupMessage::Close(grace), _) => self.close(grace),
            (GroupMessage::Tagged { job, ticket, .. }, Some(error)) => {
                self.answer(job, ticket, Err(error))
            }
            (_, Some(_)) => {}
            (GroupMessage::Tagged { direction, peer, tag, job, mut ticket }, None) => {
                self.mark_start(&mut ticket);
                self.note_new_call(&ticket);
                if let Err(fault) =
                    self.tagged.start(direction, peer, tag, Transfer { job, ticket })
                {
                    self.on_fault(fault);
                }
            }
            (GroupMessage::Refused(error), None) => self.queue.push_back(Turn::Refused(error)),
            (GroupMessage::Notice(peer, notice), None) => self.on_notice(peer, notice),
            (GroupMessage::Gone { peer, cause, is_sudden }, None) => {
                self.on_departure(peer, cause, is_sudden)
            }
            (GroupMessage::Back(peer), None) => self.on_return(peer),
            (GroupMessage::Abort(error), None) => self.fail(error, true),
        }
    }
}

impl Drop for GroupActor {
    fn drop(&mut self) {
        let (rank, group) = (self.services.fabric.rank, self.shared.membership.id);
        // Only a panic stops the actor before it is closed, or with calls unanswered.
        if !self.is_closing || self.is_busy() {
            let cause = Departure::Panicked("its group actor stopped".to_owned());
            self.fail(error::rank_lost(rank, cause), true);
        }
        self.shared.set_failure(Error::Closed);
        // The links close before the rank hears of it, since the rank may then end this thread.
        drop((self.collectives.abandon(false), self.tagged.abandon(false)));
        self.services.ledger.count_groups(-1);
        self.services.rank.do_send(RankMessage::Closed { group });
    }
}
