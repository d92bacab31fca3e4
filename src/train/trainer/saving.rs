//! A run's checkpoints, which may be written while it goes on.

use std::path::PathBuf;

use futures_util::FutureExt;

use super::{Result, Setup, Worker};
use crate::Pending;
use crate::checkpoint::{Checkpoints, Progress};
use crate::train::best::{self, Best};
use crate::train::metrics::Metrics;
use crate::train::output::Claim;
use crate::train::resume;
use crate::train::trainer_state::TrainerState;

/// A checkpoint of `train.async_save` that is being written.
pub(super) struct Saving {
    step: u64,
    best: Option<Best>,
    pending: Pending<PathBuf>,
}

impl Worker {
    /// With a `best_loss`, it is kept until another has a lower one.
    pub(super) fn checkpoint(&mut self, best_loss: Option<f64>) -> Result<()> {
        let Setup { session, config, inputs, .. } = &self.setup;
        let _span = config.train.output.as_ref().map(|_| session.span("checkpoint"));
        let data = inputs.evaluation.as_ref().map_or(0, |it| it.digest());
        // After the last step, a copy would gain nothing.
        let (step, is_async) = (self.past.step, config.train.async_save && !self.is_done());
        self.finish_saving()?;
        let best = best_loss
            .map(|eval_loss| Best { eval_loss, data, checkpoint: None })
            .or_else(|| self.past.best.clone());
        // The link to the best points to the earlier one until this thread takes note of the save.
        let spared = if is_async { self.past.best.clone() } else { best.clone() };
        let Some((checkpoints, progress)) = self.prepare(best.clone(), spared)? else {
            return Ok(());
        };
        if !is_async {
            let saved = checkpoints.save(&mut *self.parameters.store(), &progress);
            return self.note_save(step, best, saved);
        }
        let begun = checkpoints.async_save(&mut *self.parameters.store(), &progress);
        match begun {
            Ok(pending) => self.saving = Some(Saving { step, best, pending }),
            Err(error) => self.note_save(step, best, Err(error))?,
        }
        Ok(())
    }

    /// Has `save` write a checkpoint of state that is in no store.
    pub(in crate::train) fn checkpoint_with(
        &mut self,
        save: impl FnOnce(&Checkpoints, &Progress) -> crate::Result<PathBuf>,
    ) -> Result<()> {
        let best = self.past.best.clone();
        let Some((checkpoints, progress)) = self.prepare(best.clone(), best.clone())? else {
            return Ok(());
        };
        self.note_save(self.past.step, best, save(&checkpoints, &progress))
    }

    /// Where to save and with what progress, if there is an output.
    fn prepare(
        &mut self,
        best: Option<Best>,
        spared: Option<Best>,
    ) -> Result<Option<(Checkpoints, Progress)>> {
        self.setup.claim.iter().try_for_each(Claim::renew)?;
        self.record(Metrics::sync);
        let (train, past) = (&self.setup.config.train, &self.past);
        Ok(train.output.as_ref().map(|output| {
            let checkpoints = resume::checkpoints(output).keep(train.keep_checkpoints);
            let checkpoints = checkpoints.sparing(spared.and_then(|it| it.checkpoint).as_deref());
            let mut progress = Progress::new(past.step, past.rows);
            progress.user_bytes = TrainerState::write(&self.setup, past.position, best);
            (checkpoints.in_view(self.setup.epoch), progress)
        }))
    }

    /// Waits for the checkpoint that is being written, if there is one.
    pub(super) fn finish_saving(&mut self) -> Result<()> {
        self.saving.take().map_or(Ok(()), |it| self.note_save(it.step, it.best, it.pending.wait()))
    }

    /// Takes the outcome of that checkpoint if it has one. It does not block.
    pub(super) fn check_saving(&mut self) -> Result<()> {
        let saved = self.saving.as_mut().and_then(|it| (&mut it.pending).now_or_never());
        let ended = self.saving.take_if(|_| saved.is_some()).zip(saved);
        ended.map_or(Ok(()), |(it, saved)| self.note_save(it.step, it.best, saved))
    }

    /// For a run that ends early, and has no way to return this error.
    pub(in crate::train) fn finish_saving_or_warn(&mut self) {
        if let Err(error) = self.finish_saving() {
            tracing::warn!("the checkpoint that was being written is lost: {error}");
        }
    }

    fn note_save(
        &mut self,
        step: u64,
        best: Option<Best>,
        saved: crate::Result<PathBuf>,
    ) -> Result<()> {
        let Some(folder) =
            (if self.is_stopped { Some(saved?) } else { self.unless_outlived(saved)? })
        else {
            tracing::warn!("step {step} has no checkpoint, since a rank is lost");
            return Ok(());
        };
        let best = best.map(|best| best.found_in(&folder));
        if let Some(claim) = self.claim() {
            claim.note_checkpoint(&folder);
            best::link(&claim.folder().join(resume::FOLDER), best.as_ref());
        }
        self.past.best = best;
        Ok(())
    }
}

/// The output must stay locked until the last write has ended.
impl Drop for Worker {
    fn drop(&mut self) {
        self.finish_saving_or_warn();
    }
}
