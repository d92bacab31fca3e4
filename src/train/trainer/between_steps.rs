//! What may be due after a step: a stop, an evaluation and a checkpoint.

use serde_json::json;

use super::{Error, Result, Setup, Step, Worker};
use crate::ReduceOp;
use crate::train::batch::Batch;
use crate::train::data::{Position, Stream};
use crate::train::inputs::Inputs;
use crate::train::passes;
use crate::train::stop::Stop;

const STEPS_BETWEEN_EVALUATIONS: usize = 100;

impl Worker {
    /// Does what is due after the last step, and gives that. An elastic run may repeat it.
    pub(in crate::train) fn end_step(&mut self) -> Result<Step> {
        let mut step = self.past.last.clone().ok_or(crate::Error::Closed)?;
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
        self.record(|metrics| metrics.add(json!(step)));
        self.past.last = Some(step.clone());
        // The checkpoint that is being written may be the one to beat.
        if step.eval_loss.is_some() { self.finish_saving() } else { self.check_saving() }?;
        let is_best = |&loss: &f64| {
            self.setup.has_checkpoints && self.past.best.iter().all(|it| loss < it.eval_loss)
        };
        let best_loss = step.eval_loss.filter(is_best);
        if saves || self.is_stopped || best_loss.is_some() {
            self.checkpoint(best_loss)?;
        }
        self.leave_if_done().map(|()| step)
    }

    /// Saves a checkpoint, and takes no more steps.
    pub(in crate::train) fn stop_now(&mut self) -> Result<()> {
        self.is_stopped = true;
        self.checkpoint(None).inspect_err(|_| self.is_stopped = false)
    }

    pub(in crate::train) fn evaluate(&mut self) -> Result<Option<f64>> {
        let loss = self.evaluation_loss()?;
        if let (Some(loss), 0) = (loss, self.past.step) {
            self.record(|metrics| metrics.add(json!({"step": 0, "eval_loss": loss})));
        }
        Ok(loss)
    }

    fn evaluation_loss(&self) -> Result<Option<f64>> {
        let Setup { world, config, inputs: Inputs { source, evaluation, .. }, .. } = &self.setup;
        let Some(data) = evaluation else { return Ok(None) };
        let store = self.parameters.params.store();
        // The last update's gathers come after its own confirmation.
        store.or_fail(store.stage.map_or(Ok(()), |_| store.confirm()))?;
        drop(store);
        let (mut stream, mut sums) = (Stream::new(None, Position::default()), [0.0; 2]);
        while stream.position().epoch == 0 {
            let drawn = stream.batch(data, source, config.train.global_batch, true)?;
            // If the pass ended with a full batch and then items of no rows, these are of the next one.
            if (stream.position().epoch, stream.position().rows) > (1, 0) {
                break;
            }
            let batch = Batch::read(&self.setup, data, &drawn, self.is_lockstep)?;
            let own = passes::evaluate(&self.setup, self.model()?, &batch)?;
            sums = [sums[0] + own.sum, sums[1] + own.tokens];
        }
        self.parameters.params.store().confirm_passes()?;
        // Ranks that divide the layers all have the same sums, which leaves the mean as it is.
        let patient = world.with_timeout(None).named("evaluation");
        let summed =
            self.unless_outlived(patient.blocking().all_reduce(&mut sums, ReduceOp::Sum))?;
        Ok(summed.map(|()| sums[0] / sums[1].max(1.0)))
    }
}
