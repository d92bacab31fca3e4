//! The group actor's state: its queue of calls, and how they end.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rankwise_engine::buffer::Job;
use rankwise_engine::call::CallKind;
use rankwise_engine::error::{self, Departure};
use rankwise_engine::executor::{Collectives, Direction, Transfer, Transfers};
use rankwise_engine::transport::Traffic;
use rankwise_engine::{Error, Result};

use super::dead_links::Starved;
use super::deadlines::Deadlines;
use super::mailbox::{Command, Posted, Recipient, trim};
use super::meter::Meter;
use super::spin::YieldBackoff;
use super::watch::Watch;
use super::{GroupMessage, Shared, Ticket};
use crate::rank::protocol::Failure;
use crate::rank::{RankMessage, RegroupRequest, Services};
use crate::stats::Ending;

/// A place in the order of collectives.
pub(super) enum Turn {
    Call(Posted),
    Refused(Error),
}

/// What is kept about a stream-ordered call until it has ended.
pub(super) struct InFlight {
    pub(super) ticket: Ticket,
    traffic: Traffic,
}

pub(super) struct GroupState {
    pub(super) services: Services,
    pub(super) shared: Arc<Shared>,
    pub(super) meter: Meter,
    pub(super) collectives: Collectives,
    pub(super) tagged: Transfers<Ticket>,
    /// The collectives that have not started.
    pub(super) queue: VecDeque<Turn>,
    /// The one that has.
    pub(super) running: Option<Ticket>,
    /// Stream-ordered calls that have been answered, until the device has finished them.
    pub(super) in_flight: VecDeque<InFlight>,
    /// The number of the running collective, or else of the next.
    pub(super) sequence: u64,
    pub(super) watch: Watch,
    pub(super) starved: Starved,
    pub(super) deadlines: Deadlines,
    pub(super) failed: Option<Error>,
    pub(super) is_closing: bool,
    /// Whether the last poll ended in the middle of its work, to give other tasks a turn.
    pub(super) has_yielded: bool,
    pub(super) backoff: YieldBackoff,
    /// How often tasks on an arbiter have driven it since the actor's own task has.
    pub(super) drives_in_a_row: u32,
    /// Whether the actor has waited on the links since a caller last drove them.
    pub(super) is_watching_links: bool,
    pub(super) recipient: Recipient,
}

impl GroupState {
    pub(super) fn new(services: Services, recipient: Recipient) -> Self {
        let shared = recipient.shared.clone();
        Self {
            collectives: Collectives::new(
                &services.fabric,
                services.backend.clone(),
                &shared.membership,
            ),
            tagged: Transfers::new(&services.fabric, services.backend.clone(), &shared.membership),
            queue: VecDeque::new(),
            running: None,
            in_flight: VecDeque::new(),
            sequence: 0,
            watch: Watch::default(),
            starved: Starved::new(),
            deadlines: Deadlines::default(),
            failed: None,
            is_closing: false,
            has_yielded: false,
            backoff: YieldBackoff::default(),
            drives_in_a_row: 0,
            is_watching_links: false,
            services,
            shared,
            recipient,
            meter: Meter::default(),
        }
    }

    /// Whether any call is unanswered, or still on the device.
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        self.running.is_some()
            || !self.queue.is_empty()
            || !self.in_flight.is_empty()
            || !self.tagged.finished.is_empty()
            || (self.tagged.is_in_use() && self.tagged.tickets().next().is_some())
    }

    /// Whether a call could start now with nothing else to be looked at.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        !self.is_busy() && self.failed.is_none() && !self.is_closing && !self.watch.has_news()
    }

    /// How many collectives are known to have ended on this rank.
    fn completed(&self) -> u64 {
        self.sequence - self.in_flight.len() as u64
    }

    /// Starts the next collective if none is running, and says whether anything changed.
    #[inline]
    pub(super) fn start_next(&mut self) -> bool {
        let is_admitted = |turn: &Turn| match turn {
            Turn::Call(posted) => self.collectives.admits(&posted.call),
            Turn::Refused(_) => true,
        };
        let is_due = self.running.is_none()
            && self.queue.front().is_some_and(is_admitted)
            && self.failed.is_none();
        if is_due {
            self.start_queued();
        }
        is_due
    }

    #[inline(never)]
    fn start_queued(&mut self) {
        match self.queue.pop_front() {
            None => {}
            Some(Turn::Refused(error)) => self.fail(error, true),
            Some(Turn::Call(posted)) => self.start_call(posted),
        }
        trim(&mut self.queue);
    }

    #[inline(always)]
    fn start_call(&mut self, Posted { call, job, ticket }: Posted) {
        if ticket.deferred.is_some() {
            return self.start_deferred(job, ticket);
        }
        self.start_made(Posted { call, job, ticket });
    }

    #[inline(always)]
    pub(super) fn start_made(&mut self, Posted { call, job, mut ticket }: Posted) {
        self.mark_start(&mut ticket);
        self.collectives.start(call, job, self.sequence);
        self.running = Some(ticket);
        self.on_start();
    }

    /// Answers the calls that are complete, and says whether there were any.
    #[inline]
    pub(super) fn answer_finished(&mut self) -> bool {
        let any = self.collectives.is_finished() || !self.tagged.finished.is_empty();
        if any {
            self.answer_all_finished();
        }
        any
    }

    #[inline(never)]
    fn answer_all_finished(&mut self) {
        if let Some(job) = self.collectives.take_finished()
            && let Some(ticket) = self.running.take()
        {
            self.sequence += 1;
            self.answer(job, ticket, Ok(()));
        }
        while let Some(Transfer { job, ticket }) = self.tagged.finished.pop() {
            self.answer(job, ticket, Ok(()));
        }
    }

    /// Enters in the stats the stream-ordered calls that the device has finished.
    #[inline(never)]
    pub(super) fn end_flights(&mut self) {
        for _ in 0..self.collectives.take_ended_flights() {
            if let Some(InFlight { ticket, traffic }) = self.in_flight.pop_front() {
                self.end(ticket, traffic, None);
            }
        }
    }

    #[inline(always)]
    pub(super) fn answer(&mut self, job: Job, mut ticket: Ticket, outcome: Result<()>) {
        let traffic = match ticket.kind {
            _ if ticket.started.is_none() => Traffic::default(),
            CallKind::Send => self.tagged.take_traffic(Direction::Send),
            CallKind::Receive => self.tagged.take_traffic(Direction::Receive),
            _ => self.collectives.take_traffic(),
        };
        // Before the answer, so that the caller's next call finds the room.
        self.shared.mailbox.release(std::mem::take(&mut ticket.room));
        if job.is_in_flight {
            self.in_flight.push_back(InFlight { ticket, traffic });
        } else {
            self.end(ticket, traffic, outcome.as_ref().err());
        }
        job.finish(outcome);
    }

    #[inline(always)]
    fn end(&mut self, ticket: Ticket, traffic: Traffic, error: Option<&Error>) {
        self.on_answer();
        let Ticket { span, entry, started, waited_before, .. } = ticket;
        let waited = started.map_or(Duration::ZERO, |_| self.meter.total - waited_before);
        let ended = self.services.machine.now();
        self.services.ledger.close(entry, Ending { started, ended, waited, traffic, error });
        drop(span);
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

    /// Fails the group with `error` here, and with `told` on the other members.
    pub(super) fn fail_telling(&mut self, error: Error, told: Error, began_here: bool) {
        if self.failed.is_some() {
            return;
        }
        self.failed = Some(error.clone());
        self.shared.set_failure(error.clone());
        self.show_running();
        self.end_wait();
        if !self.shared.has_inherited(&error) {
            self.services.ledger.report_failure(&error);
        }
        let failure = Failure { sequence: self.completed(), error: told };
        let group = self.shared.membership.id;
        self.services.rank.do_send(RankMessage::Failed { group, failure, began_here });

        self.answer_finished();
        self.end_flights();
        self.sequence = self.completed();
        while let Some(InFlight { ticket, traffic }) = self.in_flight.pop_front() {
            self.end(ticket, traffic, Some(&error));
        }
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

    pub(super) fn note_new_call(&mut self, ticket: &Ticket) {
        self.deadlines.add(ticket.deadline());
        self.watch.has_changed = true;
    }

    fn regroup(&mut self, request: RegroupRequest) {
        let cause = Departure::Aborted("it has asked to regroup".to_owned());
        self.fail_if_due();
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

    /// Takes note of the commands that came with the state.
    pub(super) fn read_mail(&mut self) {
        while let Some(command) = self.recipient.commands.pop_front() {
            match command {
                Command::Collective(posted) if self.failed.is_none() => {
                    self.note_new_call(&posted.ticket);
                    if self.running.is_none()
                        && self.queue.is_empty()
                        && self.collectives.admits(&posted.call)
                    {
                        self.start_call(posted);
                    } else {
                        self.queue.push_back(Turn::Call(posted));
                    }
                }
                other => self.on_command(other),
            }
        }
        trim(&mut self.recipient.commands);
    }

    /// Handles any command but a collective that can run.
    #[inline(never)]
    fn on_command(&mut self, command: Command) {
        match (command, self.failed.clone()) {
            (Command::Regroup(request), _) => self.regroup(request),
            (Command::Message(message), _) => self.on_message(message),
            (Command::Refused(error), None) => self.queue.push_back(Turn::Refused(error)),
            (Command::Refused(_), Some(_)) => {}
            (Command::Tagged { direction, peer, tag, job, mut ticket }, None) => {
                self.mark_start(&mut ticket);
                self.note_new_call(&ticket);
                if let Err(fault) =
                    self.tagged.start(direction, peer, tag, Transfer { job, ticket })
                {
                    self.on_fault(fault);
                }
            }
            (
                Command::Collective(Posted { job, ticket, .. })
                | Command::Tagged { job, ticket, .. },
                error,
            ) => self.answer(job, ticket, Err(error.unwrap_or(Error::Closed))),
        }
    }

    fn on_message(&mut self, message: GroupMessage) {
        match message {
            GroupMessage::Close(grace) => self.close(grace),
            _ if self.failed.is_some() => {}
            GroupMessage::Notice(peer, notice) => self.on_notice(peer, notice),
            GroupMessage::Gone { peer, cause, is_sudden } => {
                self.on_departure(peer, cause, is_sudden)
            }
            GroupMessage::Back(peer) => self.on_return(peer),
            GroupMessage::Watch(peers) => peers.into_iter().for_each(|peer| self.probe(peer)),
            GroupMessage::Abort(error) => self.fail(error, true),
        }
    }
}

impl Drop for GroupState {
    fn drop(&mut self) {
        let (rank, group) = (self.services.fabric.rank, self.shared.membership.id);
        // Only a panic stops the actor before it is closed, or with calls unanswered.
        if !self.is_closing || self.is_busy() {
            let cause = Departure::Panicked("its group actor stopped".to_owned());
            self.fail(error::rank_lost(rank, cause), true);
            self.recipient.collect();
            self.read_mail();
        }
        self.shared.set_failure(Error::Closed);
        // The links close before the rank hears of it, since the rank may then end this thread.
        drop((self.collectives.abandon(false), self.tagged.abandon(false)));
        self.services.ledger.count_groups(-1);
        self.services.rank.do_send(RankMessage::Closed { group });
    }
}
