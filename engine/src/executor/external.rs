//! The steps of a collective that involves a device or a library.
//!
//! | back end | steps |
//! |---|---|
//! | our own | fetch from the device, run over the links, store |
//! | a library | check over the links, vote for the turn if it needs one, run in the library, confirm if it needs that |
//!
//! A call in program order waits for its turn and does not vote. A stream-ordered call is answered once it
//! is on the library's stream, and is not confirmed.

use std::sync::Arc;
use std::task::Context;

use parking_lot::Mutex;

use super::in_flight::{Flight, InFlight, keep_until_drained};
use super::rounds::Rounds;
use super::{Cause, Collective, Counts, Fault, Membership, Request, staged};
use crate::buffer::{Buffers, Job};
use crate::call::{CallKind, CollectiveCommunication, Difference, Layout, Signature, digest};
use crate::device::{Access, Event, Staged};
use crate::element::ReduceOp;
use crate::library::{
    Backend, Claim, Communicator, LaunchOrder, Launched, Setting, Turn, is_native, run_collective,
};
use crate::transport::Traffic;
use crate::work::Work;
use crate::{Result, error};

/// What a group has for running its collectives.
pub(super) struct GroupResources {
    pub(super) rounds: Rounds,
    pub(super) backend: Option<Arc<Backend>>,
    /// Made by the first call.
    pub(super) communicator: Option<Arc<dyn Communicator>>,
    pub(super) group: Membership,
    /// What the library was given.
    pub(super) traffic: Traffic,
    pub(super) in_flight: InFlight,
}

enum Phase {
    New,
    Fetching(Work<Arc<Staged>>),
    Staged(Arc<Staged>),
    /// The ranks compare the lengths of an uneven all-to-all.
    Counting,
    /// A barrier, after which all know that all want the turn.
    Checking,
    Offering,
    Voting,
    /// The vote was lost, and would be again until a lower key has had its turn.
    Resting,
    Away(Work<Launched>),
    Confirming,
    Done,
}

pub(super) struct ExternalCall {
    pub(super) call: Collective,
    pub(super) job: Job,
    label: [u64; 2],
    phase: Phase,
    /// The result of the last check or vote.
    answers: Arc<Mutex<Vec<u64>>>,
    launch_order: Option<(Arc<LaunchOrder>, u64)>,
    claim: Option<Claim>,
    turn: Option<Turn>,
}

impl ExternalCall {
    pub(super) fn new(call: Collective, mut job: Job, label: [u64; 2]) -> Self {
        Self {
            turn: job.turn.take(),
            call,
            job,
            label,
            phase: Phase::New,
            answers: Arc::default(),
            launch_order: None,
            claim: None,
        }
    }

    pub(super) fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    pub(super) fn has_work(&self) -> bool {
        matches!(self.phase, Phase::Away(_))
    }

    pub(super) fn wake_on_progress(&self, context: &Context<'_>) {
        match (&self.phase, &self.claim) {
            (Phase::Fetching(work), _) => work.wake_at_end(context),
            (Phase::Away(work), _) => work.wake_at_end(context),
            (Phase::Offering | Phase::Resting, Some(claim)) => claim.wake_on_change(context),
            (Phase::New | Phase::Offering, None) => {
                self.turn.iter().for_each(|it| it.wake_on_change(context))
            }
            _ => {}
        }
    }

    pub(super) fn abandon(self, communicator: Option<Arc<dyn Communicator>>) -> Job {
        if let (Phase::Away(work), Some(communicator)) = (self.phase, communicator) {
            let is_out = !matches!(work.take(), Some(Ok(Launched { end: None, .. })));
            drop(work);
            if is_out {
                communicator.interrupt(self.claim.is_some());
                keep_until_drained(&communicator, self.job.placed().into_iter().cloned().collect());
            }
        }
        self.job
    }

    pub(super) fn step(&mut self, resources: &mut GroupResources) -> Result<bool, Fault> {
        let rank = resources.group.rank;
        if matches!(
            self.phase,
            Phase::Staged(_)
                | Phase::Counting
                | Phase::Checking
                | Phase::Voting
                | Phase::Confirming
        ) {
            let moved = resources.rounds.step()?;
            let Some(finished) = resources.rounds.take_finished() else { return Ok(moved) };
            finished.finish(Ok(()));
        }
        let access = Access::of(&self.call.signature, rank);
        let next = match &self.phase {
            Phase::New if self.changes_nothing(resources) => Ok(Phase::Done),
            // Once the ranks have met, none may be behind another call, or one that waits for a vote could
            // keep the others' kernels waiting for ever.
            Phase::New if self.turn.as_ref().is_some_and(|turn| !turn.is_next()) => {
                return Ok(false);
            }
            Phase::New if resources.backend.is_some() => self.begin(resources),
            Phase::New => staged::fetch(&mut self.job, access).map(Phase::Fetching),
            Phase::Fetching(work) => {
                let Some(staged) = self.job.collect(work).map_err(Fault::failure(rank))? else {
                    return Ok(false);
                };
                resources.rounds.start(self.call.clone(), staged::twin(&staged), self.label);
                Ok(Phase::Staged(staged))
            }
            Phase::Staged(staged) => {
                staged::store(&mut self.job, staged.clone(), access).map(Phase::Away)
            }
            Phase::Counting => {
                self.compare_counts()?;
                self.barrier(resources, Phase::Checking)
            }
            Phase::Checking => {
                let claim = self
                    .launch_order
                    .take()
                    .map(|(launch_order, key)| Claim::new(launch_order, key));
                self.claim = self.claim.take().or(claim);
                Ok(Phase::Offering)
            }
            Phase::Offering if self.turn.as_mut().is_some_and(|turn| !turn.begin()) => {
                return Ok(false);
            }
            Phase::Offering => match self.claim.as_ref().map(Claim::offer) {
                None => self.enter(resources),
                Some(None) => return Ok(false),
                Some(Some(vote)) => self
                    .ask(resources, CallKind::AllReduce, vec![vote.into()])
                    .map(|()| Phase::Voting),
            },
            Phase::Voting if self.answers.lock()[..] == [1] => self.enter(resources),
            Phase::Voting => {
                self.claim.iter().for_each(Claim::let_go);
                Ok(Phase::Resting)
            }
            Phase::Resting if self.claim.as_ref().is_none_or(Claim::is_first) => {
                self.barrier(resources, Phase::Checking)
            }
            Phase::Resting => return Ok(false),
            Phase::Away(work) => {
                let Some(launched) = self.job.collect(work).map_err(Fault::failure(rank))? else {
                    return Ok(false);
                };
                resources.traffic = launched.traffic;
                self.turn.iter().for_each(Turn::pass);
                match launched.end {
                    Some(end) => self.leave_running(resources, end),
                    None => {
                        self.job.placed().iter().for_each(|buffers| buffers.release());
                        self.confirm(resources)
                    }
                }
            }
            Phase::Confirming => Ok(Phase::Done),
            Phase::Done => return Ok(false),
        };
        self.phase = next.map_err(Fault::failure(rank))?;
        Ok(true)
    }

    /// Whether the call is in place on a rank that is alone, and nobody needs to see the device end it.
    fn changes_nothing(&self, resources: &GroupResources) -> bool {
        let Signature { kind, mode, .. } = self.call.signature;
        resources.group.members.len() == 1 && mode.is_stream_ordered && kind == CallKind::AllReduce
    }

    /// Goes on with a call that is on the library's stream, up to `end`.
    fn leave_running(&mut self, resources: &mut GroupResources, end: Arc<Event>) -> Result<Phase> {
        let buffers = self.job.placed().ok_or(crate::Error::Closed)?.clone();
        if self.call.signature.mode.is_stream_ordered && buffers.can_be_stream_ordered() {
            let _order = (self.claim.take(), self.turn.take());
            resources.in_flight.push(Flight { end, buffers, _order });
            self.job.is_in_flight = true;
            return Ok(Phase::Done);
        }
        let (communicator, traffic) = (resources.library(false)?.1, resources.traffic);
        let held = communicator.clone();
        let work = self.job.send_work(communicator.owner(), async move |_, _, work_state| {
            held.finish(Ok(end), work_state).await.map(|()| Launched { traffic, end: None })
        });
        work.map(Phase::Away)
    }

    /// Where an abort can spoil a call in silence, the ranks tell each other that theirs has ended well.
    fn confirm(&mut self, resources: &mut GroupResources) -> Result<Phase> {
        let is_checked =
            resources.backend.as_ref().is_some_and(|backend| backend.checks_signatures);
        let has_met = self.claim.take().is_some() | (self.turn.take().is_some() && is_checked);
        let may_be_wrong = resources.communicator.as_ref().is_some_and(|it| it.hides_aborts());
        match has_met && may_be_wrong && !self.call.signature.mode.is_stream_ordered {
            true => self.barrier(resources, Phase::Confirming),
            false => Ok(Phase::Done),
        }
    }

    fn begin(&mut self, resources: &mut GroupResources) -> Result<Phase> {
        let (backend, communicator) = resources.library(self.is_message())?;
        let (signature, is_checked) = (&self.call.signature, backend.checks_signatures);
        let is_native = is_native(&*communicator, &self.call, backend.is_reproducible);
        let launch_order = communicator.launch_order(signature, is_checked, is_native);
        self.launch_order = launch_order.filter(|_| self.turn.is_none());
        match (&signature.layout, &self.call.offsets) {
            // These lengths differ from rank to rank, so no signature has them.
            (Layout::Pairwise, Some(offsets)) => self
                .ask(resources, CallKind::AllToAll, lengths(&offsets[0]).collect())
                .map(|()| Phase::Counting),
            _ if self.launch_order.is_some() || (is_checked && !self.is_message()) => {
                self.barrier(resources, Phase::Checking)
            }
            _ => Ok(Phase::Offering),
        }
    }

    /// Whether it is a message of a [`Lane`](super::lane::Lane).
    fn is_message(&self) -> bool {
        self.call.signature.kind == CallKind::Send
    }

    fn barrier(&self, resources: &mut GroupResources, phase: Phase) -> Result<Phase> {
        self.ask(resources, CallKind::Barrier, Vec::new()).map(|()| phase)
    }

    /// Starts a small collective over the group's own links. It has this call's label, so it ends only
    /// if all members have made the same call.
    fn ask(&self, resources: &mut GroupResources, kind: CallKind, values: Vec<u64>) -> Result<()> {
        let (input, output) = if kind == CallKind::AllToAll {
            (values.clone(), values)
        } else {
            (Vec::new(), values)
        };
        let answers = self.answers.clone();
        let job = Job::owned(Buffers::pair(input, output), move |buffers, _| {
            *answers.lock() = buffers.map(|(_, output)| output).unwrap_or_default();
        });
        let op = (kind == CallKind::AllReduce).then_some(ReduceOp::And);
        let (request, place) = (
            Request { kind, op, root: None, counts: Counts::Even },
            (resources.group.rank, resources.group.members.len()),
        );
        let call = request.check(job.regions(), place, CollectiveCommunication::AUTO, None);
        resources.rounds.start(
            call.map_err(|reason| error::system("check a call", reason))?,
            job,
            self.label,
        );
        Ok(())
    }

    fn compare_counts(&self) -> Result<(), Fault> {
        let (Layout::Pairwise, Some(offsets)) = (&self.call.signature.layout, &self.call.offsets)
        else {
            return Ok(());
        };
        let answers = self.answers.lock();
        let mut pairs = lengths(&offsets[1]).zip(answers.iter().copied()).enumerate();
        let Some((peer, (ours, theirs))) = pairs.find(|(_, (ours, theirs))| ours != theirs) else {
            return Ok(());
        };
        let values = [format!("{ours} to receive"), format!("{theirs} to send")];
        let call = format!("{} #{}", self.call.signature.kind, self.label[1]);
        Err(Fault {
            peer,
            cause: Cause::Differs(call, Box::new(Difference { field: "length", values })),
        })
    }

    fn enter(&mut self, resources: &mut GroupResources) -> Result<Phase> {
        let (backend, communicator) = resources.library(self.is_message())?;
        self.claim.iter().for_each(Claim::win);
        let (call, has_turn, held) =
            (self.call.clone(), self.claim.is_some(), communicator.clone());
        let is_reproducible = backend.is_reproducible;
        let work =
            self.job.send_work(communicator.owner(), async move |regions, placed, work_state| {
                let setting = Setting { work_state, has_turn, on_device: None };
                // SAFETY: the work has the job's memory, which the call was checked against. If the
                // call is left running, `leave_running` or `abandon` keeps another library's memory alive.
                unsafe {
                    run_collective(&*held, (&call, is_reproducible), (regions, placed), setting)
                }
                .await
            });
        work.map(Phase::Away)
    }
}

impl GroupResources {
    fn library(&mut self, is_pair: bool) -> Result<(Arc<Backend>, Arc<dyn Communicator>)> {
        let backend = self.backend.clone().ok_or(crate::Error::Closed)?;
        let Membership { id, members, rank } = &self.group;
        let communicator = match &self.communicator {
            Some(communicator) => communicator,
            None => self.communicator.insert(backend.communicator(
                digest(id),
                members.clone(),
                *rank,
                is_pair,
            )?),
        };
        Ok((backend, communicator.clone()))
    }
}

fn lengths(offsets: &[usize]) -> impl Iterator<Item = u64> {
    offsets.windows(2).map(|ends| (ends[1] - ends[0]) as u64)
}
