//! What may be due after a step: a stop, an evaluation and a checkpoint.

use super::{
    Batch, Claim, Error, Inputs, Position, Result, Setup, Step, Stop, Stream, Trainer, passes,
    resume,
};
use crate::ReduceOp;
use crate::train::bookmark::Bookmark;

const STEPS_BETWEEN_EVALUATIONS: usize = 100;

impl Trainer {
    pub(super) fn end_step(&mut self, mut step: Step) -> Result<Step> {
        let (number, is_last, train) =
            (step.step, step.step == self.steps, &self.setup.config.train);
        let is_every = |steps: Option<usize>| steps.is_some_and(|it| number.is_multiple_of(it));
        let saves = is_every(train.checkpoint_every) || is_last && self.setup.has_checkpoints;
        let evaluates = self.setup.inputs.evaluation.is_some()
            && (is_last || is_every(train.eval_every.or(Some(STEPS_BETWEEN_EVALUATIONS))));

        let will_meet = saves || evaluates || is_last;
        let vote = self.stop.as_mut().map_or(Ok(false), |stop| stop.is_due(number, will_meet));
        let is_due = self.unless_outlived(vote)?;
        self.is_stopped =
            !is_last && is_due.unwrap_or_else(|| self.stop.iter().any(Stop::is_asked_here));
        // A run that is being stopped has little time.
        if evaluates && !self.is_stopped {
            step.eval_loss = self.evaluation_loss()?;
        }
        if let Some(loss) = step.eval_loss.filter(|loss| !loss.is_finite()) {
            return Err(Error::Diverged { step: number, loss, grad_norm: step.grad_norm });
        }
        if saves || self.is_stopped {
            self.checkpoint()?;
        }
        self.leave_if_done().map(|()| step)
    }

    /// The mean loss over all predicted tokens of `data.eval_path`, if that is set. Asynchronous ranks that
    /// may be stopped must leave it to `train.eval_every` once they have taken a step.
    pub fn evaluate(&mut self) -> Result<Option<f64>> {
        let loss = self.evaluation_loss();
        self.tell_others(loss)
    }

    fn evaluation_loss(&mut self) -> Result<Option<f64>> {
        let Setup { session, config, inputs: Inputs { source, evaluation, .. }, .. } = &self.setup;
        let Some(data) = evaluation else { return Ok(None) };
        let store = self.model.params.store();
        // The last update's gathers come after its own confirmation.
        store.or_fail(store.stage.map_or(Ok(()), |_| store.confirm()))?;
        drop(store);
        let (mut stream, mut sums) = (Stream::new(None, Position::default()), [0.0; 2]);
        while stream.position().epoch == 0 {
            let drawn = stream.batch(data, source, config.train.global_batch, true)?;
            let batch = Batch::read(&self.setup, data, &drawn, self.is_lockstep)?;
            let own = passes::evaluate(&self.setup, &self.model, &batch)?;
            sums = [sums[0] + own.sum, sums[1] + own.tokens];
        }
        self.model.params.store().confirm_passes()?;
        // Ranks that divide the layers all have the same sums, which leaves the mean as it is.
        let patient = session.world().with_timeout(None).named("evaluation");
        let summed =
            self.unless_outlived(patient.blocking().all_reduce(&mut sums, ReduceOp::Sum))?;
        Ok(summed.map(|()| sums[0] / sums[1].max(1.0)))
    }

    fn checkpoint(&mut self) -> Result<()> {
        let Setup { session, config, inputs, claim, .. } = &self.setup;
        let Some(output) = &config.train.output else { return Ok(()) };
        let _span = session.span("checkpoint");
        claim.iter().try_for_each(Claim::renew)?;
        self.progress.user_bytes = Bookmark::write(inputs, config, self.stream.position());
        let checkpoints = resume::checkpoints(output).keep(config.train.keep_checkpoints);
        let saved = checkpoints.save(&mut *self.parameters.keeper(), &self.progress);
        if self.is_stopped {
            saved?;
        } else if self.unless_outlived(saved)?.is_none() {
            tracing::warn!("step {} has no checkpoint, since a rank is lost", self.progress.step);
        }
        Ok(())
    }
}
