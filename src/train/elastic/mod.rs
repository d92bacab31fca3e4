//! Training that outlives lost ranks and takes in new ones.
//!
//! Each of the trainer's calls is a vote of the view's members on what to do, the work of those that train,
//! and the sharing of its outcome. After a failure the members [form](formation) the run anew in the next view,
//! and repeat what was unfinished. Ranks may then be in different calls, so each also serves the others' calls.

mod formation;
mod history;
pub(super) mod layout;
mod pause;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use history::Record;
use rankwise_engine::error;
use serde::{Deserialize, Serialize};

use super::trainer::Worker;
use super::{Error, Result, Step};
use crate::elastic::Snapshot;
use crate::membership::{Membership, View};
use crate::{Group, ReduceOp, Session};

/// A rank that does not come to this call in time is stuck, and leaves the job.
const ROLL_CALL: &str = "the members are present";
/// After so many failures of the same members with nothing done in between, they save and end.
const MAX_FAILURES: usize = 5;
/// A failure of a rank's own device, disk or links counts for so many, so that it leaves before that.
const OWN_FAILURE: usize = 3;

/// What the ranks can do together. Of those that they ask for, the last in this list comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Call {
    /// It ends as soon as this rank has its place in the run.
    Start,
    Step,
    Barrier,
    Evaluate,
    Save,
    /// What was due after a step that a failure has cut short.
    EndStep,
}

const CALLS: [Call; 6] =
    [Call::Start, Call::Step, Call::Barrier, Call::Evaluate, Call::Save, Call::EndStep];

/// What any member has said.
struct Vote {
    call: Call,
    /// Whether there is a later view.
    is_over: bool,
    /// Whether any is asked to stop, and whether any is not.
    is_asked: [bool; 2],
    has_timed_out: bool,
}

/// How a try at something has ended.
enum Outcome {
    /// This rank's call has been served.
    Done,
    Again,
    NextView,
}

pub(super) struct Elastic {
    session: Session,
    membership: Membership,
    view: View,
    pub(super) is_asked: Arc<AtomicBool>,
    /// The settings and digests that all ranks must share.
    pub(super) terms: Vec<(String, String)>,
    /// `None` until this rank has heard that the run has begun.
    record: Option<Record>,
    /// This rank's state while it has no store.
    snapshot: Snapshot,
    /// The ranks that it last divided the layers with.
    peers: Vec<usize>,
    /// Whether the members have taken their places in this view.
    is_formed: bool,
    /// When they last finished anything, if this rank has been among them.
    last_progress: Option<Duration>,
    /// Since when they are too few.
    short_since: Option<Duration>,
    /// Counted toward [`MAX_FAILURES`].
    failures: usize,
    /// The last of too many. This rank then stops as if it had been asked to, and ends with it.
    fault: Option<crate::Error>,
    /// The last step that the trainer's user has been given.
    given_step: u64,
    /// Set once this rank has left the run, or failed in it.
    end: Option<crate::Result<()>>,
    /// Whether the run is over, so that no rank needs this one any more.
    is_finished: bool,
}

/// Whether other ranks or new links may do better.
fn is_passing(error: &crate::Error) -> bool {
    use crate::Error::{RankLost, System, Timeout};
    matches!(error, RankLost { .. } | Timeout { .. } | System { .. })
}

impl Elastic {
    /// From now on this rank votes on the members, however long it takes to read its inputs.
    pub(super) fn new(session: &Session) -> Result<Self> {
        let (membership, view) = Membership::with_roll_call(session, Some(ROLL_CALL))?;
        Ok(Self {
            session: session.clone(),
            membership,
            view,
            is_asked: Arc::default(),
            terms: Vec::new(),
            record: None,
            snapshot: Snapshot::default(),
            peers: Vec::new(),
            is_formed: false,
            last_progress: None,
            short_since: None,
            failures: 0,
            fault: None,
            given_step: 0,
            end: None,
            is_finished: false,
        })
    }

    pub(super) fn has_left(&self) -> bool {
        self.end == Some(Ok(()))
    }

    pub(super) fn start(&mut self, worker: &mut Worker) -> Result<()> {
        self.call(worker, Call::Start)?;
        self.given_step = self.record.as_ref().map_or(0, |it| it.ended_step);
        Ok(())
    }

    pub(super) fn step(&mut self, worker: &mut Worker) -> Result<Option<Step>> {
        self.call(worker, Call::Step)?;
        let step = self.new_step(worker).cloned();
        self.given_step = worker.past.step;
        Ok(step)
    }

    pub(super) fn evaluate(&mut self, worker: &mut Worker) -> Result<Option<f64>> {
        self.call(worker, Call::Evaluate)?;
        Ok(self.record.as_ref().filter(|_| !self.has_left()).and_then(|it| it.eval_loss))
    }

    pub(super) fn save(&mut self, worker: &mut Worker) -> Result<()> {
        self.call(worker, Call::Save)?;
        if !self.is_exported(worker) && !self.has_left() {
            let reason = "the run was stopped while its ranks were too few to write the model";
            return Err(error::regroup(reason).into());
        }
        // No rank may go before all know that the model is saved.
        self.call(worker, Call::Barrier)
    }

    /// A step that has ended, and that the user has not been given.
    fn new_step<'a>(&self, worker: &'a Worker) -> Option<&'a Step> {
        let ended = self.record.as_ref()?.ended_step;
        worker.past.last.as_ref().filter(|it| it.step as u64 == ended && ended > self.given_step)
    }

    fn is_done(&self, worker: &Worker) -> bool {
        let has_ended = |it: &Record| it.ended_step == worker.past.step || worker.is_stopped;
        worker.is_done() && self.record.as_ref().is_some_and(has_ended)
    }

    fn is_exported(&self, worker: &Worker) -> bool {
        self.record.as_ref().is_some_and(|it| it.exported_step == Some(worker.past.step))
    }

    /// Whether a call only waits for the others, in a run that is over.
    fn is_farewell(&self, worker: &Worker, call: Call) -> bool {
        let is_idle = call <= Call::Barrier || call == Call::Save && self.is_exported(worker);
        is_idle && self.is_done(worker)
    }

    /// Makes a call, through any failures that leave this rank a member.
    pub(super) fn call(&mut self, worker: &mut Worker, call: Call) -> Result<()> {
        loop {
            if let Some(end) = self.end.clone() {
                return Ok(
                    end.or_else(|it| self.is_farewell(worker, call).then_some(()).ok_or(it))?
                );
            }
            if call == Call::Step {
                // After a return to a checkpoint, the steps are given again.
                self.given_step = self.given_step.min(worker.past.step);
            }
            let is_served = match call {
                Call::Start => self.is_formed,
                Call::Step => self.new_step(worker).is_some(),
                Call::Save => self.is_exported(worker),
                _ => false,
            };
            if is_served {
                return Ok(());
            }
            let outcome =
                if self.is_formed { self.serve(worker, call) } else { self.form(worker, call) };
            self.is_finished = self.is_done(worker);
            let moved = match outcome {
                Ok(Outcome::Done) => return Ok(()),
                Ok(Outcome::Again) => continue,
                Ok(Outcome::NextView) => self.next_view(),
                Err(Error::Runtime(cause)) if is_passing(&cause) => self.try_again(cause),
                Err(error) => Err(error),
            };
            if let Err(error) = moved {
                self.give_up(worker, &error);
                if !self.is_farewell(worker, call) {
                    return Err(error);
                }
            }
        }
    }

    fn try_again(&mut self, cause: crate::Error) -> Result<()> {
        // The others get such an error as the loss of this rank.
        let is_own = matches!(cause, crate::Error::System { .. });
        self.failures += if is_own { OWN_FAILURE } else { 1 };
        if is_own && self.is_newcomer() || self.failures >= 2 * MAX_FAILURES {
            return Err(cause.into());
        }
        self.view.group().pass_on(&cause);
        if self.failures >= MAX_FAILURES {
            self.fault.get_or_insert(cause);
        }
        self.next_view()
    }

    fn is_newcomer(&self) -> bool {
        self.session.epoch() > 0 && self.last_progress.is_none()
    }

    fn wants_to_stop(&self) -> bool {
        self.is_asked.load(Ordering::Relaxed) || self.fault.is_some()
    }

    fn next_view(&mut self) -> Result<()> {
        self.is_formed = false;
        let late =
            || error::regroup("this rank was late for a call, and the others went on without it");
        let next = self.view.wait_for_next()?.ok_or_else(late)?;
        if next.group().members() != self.view.group().members() && self.fault.is_none() {
            self.failures = 0;
        }
        self.view = next;
        Ok(())
    }

    /// Any other rank would meet the same error, so it ends the run. A newcomer's only ends its own part.
    fn give_up(&mut self, worker: &mut Worker, error: &Error) {
        worker.finish_saving_or_warn();
        let veto = error::refused(self.session.rank(), "to go on", error);
        let cause = if let Error::Runtime(cause) = error { cause.clone() } else { veto.clone() };
        if !self.is_newcomer() {
            self.view.group().fail(if is_passing(&cause) { veto } else { cause.clone() });
        }
        self.view.abandon();
        worker.give_up_duties();
        self.end = Some(Err(cause));
    }

    fn vote(&self, group: &Group, call: Call, has_timed_out: bool) -> Result<Vote> {
        let is_asked = self.wants_to_stop();
        let flags = [self.view.is_over(), is_asked, !is_asked, has_timed_out].map(u8::from);
        let mut all = [call as u8, flags[0], flags[1], flags[2], flags[3]];
        group
            .between_hosts()
            .named("what comes next")
            .blocking()
            .all_reduce(&mut all, ReduceOp::Max)?;
        let [_, is_over, is_asked, goes_on, has_timed_out] = all.map(|it| it > 0);
        let call = CALLS.get(usize::from(all[0])).copied().unwrap_or(call);
        Ok(Vote { call, is_over, is_asked: [is_asked, goes_on], has_timed_out })
    }

    /// Does the next thing that any member asks for.
    fn serve(&mut self, worker: &mut Worker, call: Call) -> Result<Outcome> {
        let (group, is_done) = (self.view.group().clone(), self.is_done(worker));
        let own = match self.record.as_ref().map_or(0, |it| it.ended_step) {
            ended if ended < worker.past.step && !worker.is_stopped => Call::EndStep,
            // The run has gone back to a checkpoint, from before the user's last step.
            ended if ended < self.given_step && !is_done => Call::Step,
            _ if call == Call::Step && is_done => Call::Barrier,
            _ => call,
        };
        let patient = group.idling();
        let vote = self.vote(if own == Call::Barrier { &patient } else { &group }, own, false)?;
        if vote.is_over && !is_done {
            return Ok(Outcome::NextView);
        }
        match (vote.call, vote.is_asked) {
            (Call::Barrier, _) => {}
            (Call::Step, [true, true]) => {
                self.is_formed = false;
                return Ok(Outcome::Again);
            }
            (chosen, [is_asked, _]) => {
                if worker.is_training() {
                    self.work(worker, chosen, is_asked)?;
                }
                // An export takes as long as its disk does.
                let waits = chosen == Call::Save || !worker.is_training();
                self.conclude(worker, if waits { &patient } else { &group })?;
                self.record.iter_mut().for_each(|record| record.ended_step = worker.past.step);
                self.failures = 0;
            }
        }
        let is_own = vote.call == own && (own == call && own != Call::Step || own == Call::Barrier);
        Ok(if is_own { Outcome::Done } else { Outcome::Again })
    }

    fn work(&mut self, worker: &mut Worker, call: Call, is_asked: bool) -> Result<()> {
        let record = self.record.as_mut().ok_or(crate::Error::Closed)?;
        match call {
            Call::Step if is_asked => worker.stop_now()?,
            Call::Step => worker.step().map(drop)?,
            Call::EndStep => worker.end_step().map(drop)?,
            Call::Evaluate => record.eval_loss = worker.evaluate()?,
            Call::Save => {
                worker.export()?;
                if worker.setup.is_leader {
                    record.exported_step = Some(worker.past.step);
                }
            }
            Call::Start | Call::Barrier => {}
        }
        Ok(())
    }

    /// Waits until all are through with their work, and gives them the leader's account of it.
    fn conclude(&mut self, worker: &mut Worker, group: &Group) -> Result<()> {
        // Each rank takes note of a background save by itself.
        let own_best = worker.is_training().then(|| worker.past.best.clone());
        self.share_history(
            worker,
            (&group.between_hosts(), "all are through"),
            worker.setup.is_leader,
        )?;
        own_best.into_iter().for_each(|best| worker.past.best = best);
        self.last_progress = Some(self.session.elapsed());
        Ok(())
    }
}

/// A rank that leaves by vote shrinks the quorum, where one that vanishes may cost the others theirs.
impl Drop for Elastic {
    fn drop(&mut self) {
        if !self.is_finished {
            self.view.abandon();
        }
        let _ = self.membership.leave().wait();
    }
}
