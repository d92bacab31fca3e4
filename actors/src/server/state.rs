//! The workers' clocks, and who may go on when. It has no links and no timers.

use std::sync::Arc;

use rankwise_engine::gradient::Gradient;
use rankwise_engine::update::Rates;
use rankwise_engine::{Error, Result};

use super::ServerSpec;
use super::pieces::ServedPieces;
use super::protocol::{Figures, Receipt, Reply, Request, Selection, Stamp, Tally, violation};

#[derive(Default)]
struct Worker {
    /// It has left or is lost, so nobody waits for its steps.
    is_out: bool,
    /// The steps whose gradients have all come, and those that it has gone on from.
    committed: u64,
    completed: u64,
    /// Of its last committed step.
    figures: Option<Figures>,
    /// They wait for the commit, so that a worker that is lost leaves no half of a step.
    pushed: Vec<(usize, Gradient)>,
}

/// What a request's reply waits for.
pub(super) enum Wish {
    Nothing,
    /// Leave to go on from this step.
    Step(u64),
    Values(Vec<Selection>, Stamp),
    State(usize),
    AllLeft,
}

#[derive(Default)]
struct Rounds {
    closed: u64,
    applied: u64,
    /// Of the last one that was closed.
    receipt: Receipt,
}

pub(super) struct State {
    served: ServedPieces,
    /// The job's rank of the server, and of each worker.
    pub(super) rank: usize,
    members: Arc<[usize]>,
    workers: Vec<Worker>,
    /// `None` if no piece is in lockstep.
    rounds: Option<Rounds>,
    staleness: Option<u64>,
    outlives_workers: bool,
    version: u64,
    lost: Vec<(usize, Error)>,
}

/// The least of the clocks of the workers that are in. They are `u64::MAX` once all are out.
#[derive(Clone, Copy)]
pub(super) struct Slowest {
    committed: u64,
    completed: u64,
}

impl State {
    pub(super) fn new(spec: ServerSpec, members: Arc<[usize]>) -> Self {
        Self {
            workers: members.iter().map(|_| Worker::default()).collect(),
            rounds: spec.has_rounds().then(Rounds::default),
            rank: members[spec.rank],
            staleness: spec.staleness,
            outlives_workers: spec.outlives_workers,
            served: ServedPieces::new(spec.pieces),
            version: 0,
            lost: Vec::new(),
            members,
        }
    }

    /// Does what can be done of a request now. A sender past the workers is a cache.
    pub(super) fn take(&mut self, sender: usize, request: Request) -> Result<Wish> {
        match (request, self.workers.get_mut(sender).filter(|worker| !worker.is_out)) {
            (Request::Pull(selections, wanted), _) => return Ok(Wish::Values(selections, wanted)),
            (Request::Goodbye, None) => {}
            (Request::Goodbye, Some(_)) | (_, None) => {
                return Err(violation("a request came out of turn"));
            }
            (Request::Load(piece, first), _) => self.served.load(piece, first.values)?,
            (Request::Save(piece), _) => return Ok(Wish::State(piece)),
            (Request::Restore(piece, steps, arrays), _) => {
                self.served.restore(piece, steps, arrays)?;
                self.version += 1;
            }
            (Request::Push((piece, rows), payload), Some(worker)) => {
                let gradient = Gradient { rows, values: payload.values };
                let kept = self.served.accept(sender, piece, gradient)?;
                worker.pushed.extend(kept.map(|gradient| (piece, gradient)));
            }
            (Request::Commit { figures, scale }, Some(worker)) => {
                for (piece, gradient) in worker.pushed.drain(..) {
                    if let Some((Figures { lr, .. }, gradient_scale)) = figures.zip(scale) {
                        self.served.apply(piece, &gradient, Rates { lr, gradient_scale });
                    }
                }
                (worker.figures, worker.committed) = (figures, worker.committed + 1);
                if self.staleness.is_none() {
                    worker.completed = worker.committed;
                }
                self.version += 1;
                return Ok(Wish::Step(worker.committed));
            }
            (Request::Apply { step, scale }, _) => {
                let is_due = |rounds: &&mut Rounds| rounds.applied < step && rounds.closed == step;
                if let Some(rounds) = self.rounds.as_mut().filter(is_due) {
                    let lr = rounds.receipt.tally.lr;
                    self.served
                        .apply_round(scale.map(|gradient_scale| Rates { lr, gradient_scale }));
                    rounds.applied = step;
                }
            }
            (Request::Complete, Some(worker)) => worker.completed = worker.committed,
            (Request::Leave, Some(worker)) => {
                worker.is_out = true;
                return Ok(Wish::AllLeft);
            }
        }
        Ok(Wish::Nothing)
    }

    /// Goes on without a sender, or else fails with the cause of its loss.
    pub(super) fn lose(&mut self, sender: usize, cause: Error) -> Result<()> {
        let have_all_left = self.workers.iter().all(|worker| worker.is_out);
        // A cache's loss shows in its own worker's link.
        let Some(worker) = self.workers.get_mut(sender).filter(|_| !have_all_left) else {
            return Ok(());
        };
        if !self.outlives_workers && !worker.is_out {
            return Err(cause);
        }
        *worker = Worker { is_out: true, ..Worker::default() };
        self.lost.push((self.members[sender], cause));
        // If the others have gone because they gave up on this rank, it is the one that is lost.
        let blames_this_rank = |(rank, cause): &&(usize, Error)| {
            let is_named = matches!(cause, Error::RankLost { rank, .. } if *rank == self.rank);
            *rank != self.rank && (is_named || *cause == Error::Closed)
        };
        let blames = Vec::from_iter(self.lost.iter().filter(blames_this_rank));
        let is_alone = self.present().all(|(rank, _)| rank == self.rank);
        let verdict = blames.first().filter(|_| is_alone && 2 * blames.len() > self.lost.len());
        verdict.map_or(Ok(()), |(_, cause)| Err(cause.clone()))
    }

    /// The workers that are in, each with its rank in the job.
    fn present(&self) -> impl Iterator<Item = (usize, &Worker)> {
        self.members.iter().copied().zip(&self.workers).filter(|(_, worker)| !worker.is_out)
    }

    fn figures(&self) -> Vec<(usize, Figures)> {
        self.present().filter_map(|(rank, worker)| Some((rank, worker.figures?))).collect()
    }

    /// Closes the open round if all have committed.
    pub(super) fn advance(&mut self) -> Result<Slowest> {
        let least = |clock: fn(&Worker) -> u64| {
            self.present().map(|(_, worker)| clock(worker)).min().unwrap_or(u64::MAX)
        };
        let (committed, completed) = (least(|one| one.committed), least(|one| one.completed));
        if let Some(Rounds { closed, applied, .. }) = self.rounds
            && committed == closed + 1
        {
            let tally = Tally::of_round(committed, &self.figures())?;
            let receipt =
                Receipt { tally, squares: self.served.close_round(), ..Receipt::default() };
            self.rounds = Some(Rounds { closed: committed, applied, receipt });
        }
        Ok(Slowest { committed, completed })
    }

    fn stamp(&self, slowest: Slowest) -> Stamp {
        let rounds = self.rounds.as_ref().filter(|_| slowest.committed < u64::MAX);
        Stamp { version: self.version, floor: rounds.map_or(slowest.committed, |it| it.applied) }
    }

    /// The reply, if its time has come.
    pub(super) fn grant(&self, wish: &Wish, slowest: Slowest) -> Result<Option<Reply>> {
        let receipt = |receipt| Reply::Receipt(Receipt { lost: self.lost.clone(), ..receipt });
        Ok(match (wish, &self.rounds) {
            (Wish::Nothing, _) => Some(Reply::Done),
            (Wish::Step(step), Some(rounds)) => {
                (rounds.closed >= *step).then(|| receipt(rounds.receipt.clone()))
            }
            (Wish::Step(step), None) => {
                let lead = step.saturating_sub(slowest.completed);
                self.staleness.is_none_or(|bound| lead <= bound).then(|| {
                    receipt(Receipt {
                        tally: Tally::of(&self.figures()),
                        lead,
                        ..Receipt::default()
                    })
                })
            }
            (Wish::Values(selections, wanted), _) if self.stamp(slowest).satisfies(*wanted) => {
                let values = selections.iter().map(|selection| self.served.read(selection));
                Some(Reply::Values(values.collect::<Result<_>>()?, self.stamp(slowest)))
            }
            (Wish::Values(..), _) => None,
            (Wish::State(piece), _) => Some(self.served.save(*piece)?),
            (Wish::AllLeft, _) => {
                (slowest.committed == u64::MAX).then(|| receipt(Receipt::default()))
            }
        })
    }

    /// A wish as errors name it, and the ranks of the job that hold it up.
    pub(super) fn laggards(&self, wish: &Wish) -> (String, Vec<usize>) {
        let (call, step) = match *wish {
            Wish::Step(step) | Wish::Values(_, Stamp { floor: step, .. }) => {
                (format!("the parameter server's step {step}"), step)
            }
            Wish::Nothing | Wish::State(_) | Wish::AllLeft => {
                ("leaving the parameter server".to_owned(), u64::MAX)
            }
        };
        let is_behind = |worker: &Worker| match self.staleness.filter(|_| self.rounds.is_none()) {
            Some(bound) => worker.completed + bound < step,
            None => worker.committed < step,
        };
        (
            call,
            self.present().filter(|(_, worker)| is_behind(worker)).map(|(rank, _)| rank).collect(),
        )
    }
}
