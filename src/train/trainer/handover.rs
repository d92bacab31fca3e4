//! How a rank of an elastic run gives up its state and its duties, and takes over another's.

use super::{Result, Worker};
use crate::elastic::Snapshot;
use crate::train::{output, resume};

impl Worker {
    pub(in crate::train) fn is_training(&self) -> bool {
        self.model.is_some()
    }

    /// Moves its state, if it has any, to `snapshot`.
    pub(in crate::train) fn stand_down(&mut self, snapshot: &mut Snapshot) -> Result<()> {
        self.finish_saving_or_warn();
        let add = |_| snapshot.add(self.parameters.store().inner());
        Ok(self.model.take().map_or(Ok(()), add)?)
    }

    pub(in crate::train) fn give_up_duties(&mut self) {
        (self.setup.is_leader, self.metrics, self.setup.claim) = (false, None, None);
    }

    /// The leader takes the output from an earlier one. Before the run has begun, it claims that later.
    pub(in crate::train) fn assign_duties(
        &mut self,
        is_leader: bool,
        has_begun: bool,
    ) -> Result<()> {
        // Another rank may have led a view that this one never got through.
        if !is_leader || self.claim().is_none() {
            self.give_up_duties();
        }
        self.setup.is_leader = is_leader;
        let output = self.setup.config.train.output.clone().filter(|_| is_leader && has_begun);
        let Some((output, leadership)) = output.zip(self.setup.leadership()) else { return Ok(()) };
        output::check_not_taken(&output, leadership.job)
            .and_then(|()| self.setup.claim_output())?;
        let latest = resume::checkpoints(&output).latest()?;
        self.setup.claim.iter().try_for_each(|claim| {
            latest.iter().for_each(|checkpoint| claim.note_checkpoint(checkpoint));
            claim.sign()
        })
    }

    /// A new leader goes on with the run's figures. Those of a step that has not ended are written again.
    pub(in crate::train) fn take_over_record(&mut self, ended_step: u64) -> Result<()> {
        if self.metrics.is_none() {
            let output = self.setup.config.train.output.as_deref();
            self.metrics = self.setup.metrics(output.map(|output| (output, ended_step)))?;
        }
        Ok(())
    }
}
