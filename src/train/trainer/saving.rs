//! A run's checkpoints, which may be written while it goes on.

use std::path::PathBuf;

use futures_util::FutureExt;

use super::{Best, Claim, Metrics, Result, Setup, Trainer, best, resume};
use crate::Pending;
use crate::train::bookmark::Bookmark;

/// A checkpoint of `train.async_save` that is being written.
pub(super) struct Saving {
    step: u64,
    best: Option<Best>,
    pending: Pending<PathBuf>,
}

impl Trainer {
    /// With a `best_loss`, it is kept until another has a lower one.
    pub(super) fn checkpoint(&mut self, best_loss: Option<f64>) -> Result<()> {
        let Setup { session, config, inputs, claim, .. } = &self.setup;
        let Some(output) = &config.train.output else { return Ok(()) };
        let _span = session.span("checkpoint");
        self.finish_saving()?;
        claim.iter().try_for_each(Claim::renew)?;
        self.record(Metrics::sync);
        let data = inputs.evaluation.as_ref().map_or(0, |it| it.digest());
        let best = best_loss
            .map(|eval_loss| Best { eval_loss, data, checkpoint: None })
            .or_else(|| self.best.lock().clone());
        let (step, mut progress) = (self.progress.step, self.progress.clone());
        progress.user_bytes = Bookmark::write(&self.setup, self.stream.position(), best.clone());
        let checkpoints = resume::checkpoints(output).keep(config.train.keep_checkpoints);
        // After the last step, a copy would gain nothing.
        let is_async = config.train.async_save && !self.is_done();
        // The link to the best points to the earlier one until this thread takes note of the save.
        let spared = if is_async { self.best.lock().clone() } else { best.clone() };
        let checkpoints = checkpoints.sparing(spared.and_then(|it| it.checkpoint).as_deref());
        if !is_async {
            let saved = checkpoints.save(&mut *self.parameters.keeper(), &progress);
            return self.note_save(step, best, saved);
        }
        let begun = checkpoints.async_save(&mut *self.parameters.keeper(), &progress);
        match begun {
            Ok(pending) => *self.saving.lock() = Some(Saving { step, best, pending }),
            Err(error) => self.note_save(step, best, Err(error))?,
        }
        Ok(())
    }

    /// Waits for the checkpoint that is being written, if there is one.
    pub(super) fn finish_saving(&self) -> Result<()> {
        let saving = self.saving.lock().take();
        saving.map_or(Ok(()), |it| self.note_save(it.step, it.best, it.pending.wait()))
    }

    /// Takes the outcome of that checkpoint if it has one. It does not block.
    pub(super) fn check_saving(&self) -> Result<()> {
        let mut saving = self.saving.lock();
        let saved = saving.as_mut().and_then(|it| (&mut it.pending).now_or_never());
        let ended = saving.take_if(|_| saved.is_some()).zip(saved);
        ended.map_or(Ok(()), |(it, saved)| self.note_save(it.step, it.best, saved))
    }

    /// For a run that ends early, and has no way to return this error.
    pub(super) fn finish_saving_or_warn(&self) {
        if let Err(error) = self.finish_saving() {
            tracing::warn!("the checkpoint that was being written is lost: {error}");
        }
    }

    fn note_save(
        &self,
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
        if let Some(claim) = &self.setup.claim {
            claim.note_checkpoint(&folder);
            best::link(&claim.folder().join(resume::FOLDER), best.as_ref());
        }
        *self.best.lock() = best;
        Ok(())
    }
}

/// The output must stay locked until the last write has ended.
impl Drop for Trainer {
    fn drop(&mut self) {
        self.finish_saving_or_warn();
    }
}
