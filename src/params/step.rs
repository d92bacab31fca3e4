//! A store's steps, and a worker's leaving.

use rankwise_actors::server::protocol::{Figures, LossSum, Receipt, Tally};

use super::ParamStore;
use crate::{Axis, Error, Group, Pending, ReduceOp, Result};

/// The result of one optimizer step. A *worker* is a rank that computes gradients.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// The norm of the workers' mean gradient, before clipping. For variables on stale or asynchronous parameter
    /// servers, this worker's own gradient counts in place of the mean. A gradient that is not finite is not applied.
    pub grad_norm: f64,
    /// The mean of the losses that the workers gave to [`add_loss`](crate::sync::Replica::add_loss) in this step, or
    /// `None` if they gave none. In stale or asynchronous training, it covers each worker's latest step.
    pub loss: Option<f64>,
    /// The number of workers that [`loss`](Self::loss) covers.
    pub workers: usize,
    /// How many more steps this worker has completed than the slowest worker.
    pub lead: u64,
}

impl Update {
    fn of(grad_norm: f64, Tally { workers, loss, .. }: Tally, lead: u64) -> Self {
        Self { grad_norm, loss: (loss.count != 0.0).then(|| loss.sum / loss.count), workers, lead }
    }
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) steps: u64,
    loss: LossSum,
    /// Whether this step is to update nothing.
    is_skipped: bool,
    /// Whether the others have been told that this rank takes another step.
    is_announced: bool,
    pub(super) has_left: bool,
    lost: Vec<(usize, Error)>,
    prepared: Option<Prepared>,
    last_update: Option<Update>,
    /// Whether the state is partly changed, as it stays if that fails.
    pub(super) is_torn: bool,
}

/// All that this rank needs to apply a step, beside its reduced gradients.
struct Prepared {
    lr: f64,
    /// What the gradients are multiplied by, unless the step is skipped.
    scale: Option<f64>,
    update: Update,
}

impl Progress {
    pub(super) fn restart_at(&mut self, steps: u64) {
        (self.steps, self.last_update) = (steps, None);
    }
}

impl ParamStore {
    pub(crate) fn steps(&self) -> u64 {
        self.progress.steps
    }

    /// What the last of those did, unless state has been loaded since.
    pub(crate) fn last_update(&self) -> Option<&Update> {
        self.progress.last_update.as_ref()
    }

    /// Whether a step has failed that other ranks may have applied.
    pub(crate) fn is_prepared(&self) -> bool {
        self.progress.prepared.is_some()
    }

    /// Applies that step to this rank's shards, for which it needs no other rank.
    pub(crate) fn apply_prepared(&mut self) -> Result<()> {
        let Some(Prepared { lr, scale, update }) = self.progress.prepared.take() else {
            return Ok(());
        };
        self.progress.is_torn = true;
        if let Some(scale) = scale {
            self.update(lr, scale).and_then(|()| self.update_backups(lr, scale))?;
        }
        self.progress.steps += 1;
        (self.progress.last_update, self.progress.is_torn) = (Some(update), false);
        Ok(())
    }

    pub(crate) fn lost_workers(&self) -> &[(usize, Error)] {
        &self.progress.lost
    }

    /// Whether no variable makes the workers wait for each other, so that they outlive a lost one.
    #[cfg(feature = "train")]
    pub(crate) fn is_asynchronous(&self) -> bool {
        self.servers.outlives_workers && !self.plan.has_collectives()
    }

    /// How many steps a worker may be ahead of another, if that is bounded.
    #[cfg(feature = "train")]
    pub(crate) fn most_lead(&self) -> Option<u64> {
        let is_lockstep = |it: &super::plan::Piece| {
            it.serving().is_none_or(|it| it.pace == super::plan::Pace::Lockstep)
        };
        let is_in_step = self.plan.has_collectives() || self.plan.pieces.iter().any(is_lockstep);
        if is_in_step { Some(0) } else { self.servers.staleness }
    }

    /// Whether each micro-batch's gradients are reduced, so that all ranks must run as many.
    pub(crate) fn reduces_each_pass(&self) -> bool {
        self.stage >= Some(2) || self.compute().is_ordered
    }

    /// Adds the summed loss of `count` examples to this step's.
    pub(crate) fn add_loss(&mut self, sum: f64, count: f64) {
        self.progress.loss = self.progress.loss + LossSum { sum, count };
    }

    /// Has this step update nothing, so that neither momentum nor weight decay acts. All ranks must call it.
    #[cfg(feature = "train")]
    pub(crate) fn skip_update(&mut self) {
        self.progress.is_skipped = true;
    }

    /// Takes a variable's gradient as complete, so that it can travel while the backward pass goes on.
    pub(crate) fn grad_ready(&mut self, variable: usize) -> Result<()> {
        if self.progress.has_left || variable >= self.params.len() {
            return Ok(());
        }
        drop(self.announce(true));
        self.with_reducer(|reducer| reducer.ready(variable))?;
        for (piece, gradient) in self.reducer.outgoing.drain(..) {
            self.servers.push(piece, gradient);
        }
        Ok(())
    }

    /// Before a step's first bucket, replicas say whether they still train. Only those that have
    /// left wait for the answer.
    fn announce(&mut self, is_training: bool) -> Option<Pending<Vec<bool>>> {
        let is_due = self.stage.is_none()
            && self.plan.has_collectives()
            && !std::mem::replace(&mut self.progress.is_announced, true);
        let ask = move |group: Group| group.all_reduce(vec![is_training], ReduceOp::Or);
        is_due.then(|| self.reducer.buckets.call(ask))
    }

    /// Ends a micro-batch that is not the step's last. If each is reduced, this is a collective.
    pub(crate) fn next_micro_batch(&mut self) -> Result<()> {
        // A pipeline's passes are not alike, so its weights are prefetched by the whole of the last step.
        let is_pipelined = self.slicing.mesh.size(Axis::Pipeline) > 1;
        let mut ended = if is_pipelined { Ok(()) } else { self.end_pass() };
        if self.reduces_each_pass() {
            ended = ended.and_then(|()| self.reducer.next_round());
        }
        self.or_fail(ended)
    }

    /// Ends the step's last micro-batch, unless that has been done.
    fn all_ready(&mut self) -> Result<()> {
        if self.reducer.is_finished {
            return Ok(());
        }
        self.end_pass()?;
        drop(self.announce(true));
        self.plan.clone().order.iter().try_for_each(|&variable| self.grad_ready(variable))
    }

    pub(super) fn check_turn(&self, call: &str) -> Result<()> {
        self.check_health()?;
        if self.progress.has_left { Err(self.reducer.refuse(call, "it has left")) } else { Ok(()) }
    }

    /// Takes every variable as ready, and blocks until the reductions have ended.
    pub(crate) fn finish_gradients(&mut self) -> Result<()> {
        self.check_turn("a step")?;
        let finished = self.all_ready().and_then(|()| self.reducer.finish());
        self.or_fail(finished)
    }

    /// Clips the ranks' mean gradient, updates the variables at the rate `lr`, and clears the gradients.
    pub(crate) fn step(&mut self, lr: f64) -> Result<Update> {
        self.check_turn("a step")?;
        if !(0.0..=1e30).contains(&lr) {
            return Err(self.reducer.refuse("a step", format!("its learning rate is {lr}")));
        }
        let figures = Figures { lr, loss: std::mem::take(&mut self.progress.loss) };
        let update = self.take_step(Some(figures));
        self.or_fail(update)
    }

    /// With no figures, this worker has left and only keeps pace.
    fn take_step(&mut self, figures: Option<Figures>) -> Result<Update> {
        self.all_ready()?;
        if self.has_servers() {
            self.confirm_passes()?;
        }
        let (step, own_squares) = (self.progress.steps + 1, self.servers.own_squares);
        let applies = !std::mem::take(&mut self.progress.is_skipped);
        let own_scale = self.optimizer.config.clip_factor(own_squares.sqrt()).filter(|_| applies);
        let commits = self.servers.commit(figures, own_scale);
        self.reducer.finish()?;
        self.sum_tied_gradients()?;
        let mut squares = self.own_squares()?;
        // The ranks' figures then tell each that all ranks of the other groups have confirmed too.
        self.confirm()?;
        let tally =
            self.plan.has_collectives().then(|| self.gather_figures(step, figures, &mut squares));
        let tally = tally.transpose()?;
        let receipts = self.servers.receipts(commits)?;
        squares = receipts.iter().fold(squares, |sum, (receipt, _)| sum + receipt.squares);
        let of_a_round = receipts.iter().find(|(_, has_rounds)| *has_rounds).or(receipts.first());
        let mut tally = tally.or(of_a_round.map(|(receipt, _)| receipt.tally)).unwrap_or_default();

        let workers = if self.compute().is_ordered { 1.0 } else { tally.workers.max(1) as f64 };
        let norm = self.slicing.norm(squares, &mut tally.loss)? / workers;
        let scale = self
            .optimizer
            .config
            .clip_factor(norm)
            .filter(|_| applies)
            .map(|factor| factor / workers);
        let grad_norm = if own_squares == 0.0 { norm } else { (norm * norm + own_squares).sqrt() };
        let lead = receipts.iter().map(|(it, _)| it.lead).max().unwrap_or(0);
        let update = Update::of(grad_norm, tally, lead);
        self.servers.apply(step, scale);
        let pulls = self.servers.refresh(Some(step));
        self.commit(Prepared { lr: tally.lr, scale, update: update.clone() })?;
        let fresh = self.servers.refreshed(pulls)?;
        self.take_fresh(fresh)?;

        self.reducer.clear()?;
        self.note_losses(&receipts);
        self.progress.is_announced = false;
        self.servers.complete();
        Ok(update)
    }

    /// Applies a step. Under `[elastic]` it first waits until every rank could do so alone.
    fn commit(&mut self, step: Prepared) -> Result<()> {
        step.scale.map_or(Ok(()), |_| self.back_up_gradients())?;
        self.progress.prepared = Some(step);
        if let Some(backups) = &self.backups {
            backups.group.named("a step is prepared").blocking().barrier()?;
        }
        self.apply_prepared().and_then(|()| self.check_health())
    }

    /// This rank's term in the squared norm. An exact sum is all rank 0's, so that adding the terms rounds nothing.
    fn own_squares(&self) -> Result<f64> {
        let counted = |variable| !self.slicing.is_copy(variable);
        if !self.compute().is_ordered {
            return self.reducer.squares(counted);
        }
        let all = self.reducer.exact_squares(counted)?;
        Ok(if self.group().rank() == 0 { all } else { 0.0 })
    }

    /// All ranks' figures. It turns `squares` from those of this rank's shards into those of all.
    fn gather_figures(&self, step: u64, own: Option<Figures>, squares: &mut f64) -> Result<Tally> {
        let [lr, sum, count] =
            own.map_or([f64::NAN; 3], |Figures { lr, loss }| [lr, loss.sum, loss.count]);
        let own = vec![lr, sum, count, *squares];
        let gather =
            move |group: Group| group.named("loss").all_gather(own, vec![0.0; 4 * group.size()]);
        let (_, all) = self.reducer.buckets.call(gather).wait()?;
        let all = all.as_chunks::<4>().0;
        // The first ranks hold one whole copy of the gradient.
        let owners = &all[..self.params.first().map_or(1, |param| param.sharding.parts)];
        *squares = owners.iter().fold(0.0, |sum, [.., squares]| sum + squares);
        let ranks = self.group().members().iter().zip(all);
        let figures = ranks.map(|(&rank, &[lr, sum, count, _])| {
            (rank, Figures { lr, loss: LossSum { sum, count } })
        });
        Tally::of_round(step, &Vec::from_iter(figures.filter(|(_, figures)| !figures.lr.is_nan())))
    }

    /// All workers take the first server's word, so that they agree once they have left.
    fn note_losses(&mut self, receipts: &[(Receipt, bool)]) {
        let Some((Receipt { lost, .. }, _)) = receipts.first() else { return };
        for (rank, cause) in lost.iter().skip(self.progress.lost.len()) {
            tracing::warn!("rank {} goes on without rank {rank}: {cause}", self.group().job_rank());
        }
        self.progress.lost.clone_from(lost);
    }

    /// Has a replica take no more steps, and blocks until all have left. Of the sparse variables on
    /// servers, it pulls only those that are `kept`.
    pub(crate) fn leave(&mut self, kept: &[usize]) -> Result<()> {
        self.check_turn("leaving")?;
        kept.iter().try_for_each(|&it| self.reducer.variable(it, "leaving").map(drop))?;
        if self.reducer.is_begun() || self.progress.is_announced {
            return Err(self.reducer.refuse("leaving", "it has gradients that no step has taken"));
        }
        let left = self.wait_for_the_others(kept);
        self.or_fail(left)
    }

    fn wait_for_the_others(&mut self, kept: &[usize]) -> Result<()> {
        // An all-reduce needs every rank, so this one sends no gradients for as long as any trains.
        while let Some(is_training) = self.announce(false)
            && is_training.wait()?[0]
        {
            self.take_step(None)?;
        }
        let farewells = self.servers.leave();
        self.note_losses(&self.servers.receipts(farewells)?);
        self.refresh(None)?;
        let mut remote = kept.iter().filter(|&&variable| self.plan.is_remote(variable));
        remote.try_for_each(|&variable| self.pulled(variable).map(drop))?;
        self.progress.has_left = true;
        self.servers.close()
    }
}
