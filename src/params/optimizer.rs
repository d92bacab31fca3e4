//! The update of one shard: by our AdamW or SGD, or by a user's optimizer.

use std::sync::Arc;

use rankwise_engine::compute::{Kernels, Update};
use rankwise_engine::update::{Rates, TASK};

use super::{Compute, Variable};
use crate::Result;
use crate::config::OptimizerConfig;

/// A custom optimizer, for [`Sharded::with_optimizer`](crate::zero::Sharded::with_optimizer). Each weight's update must
/// depend only on that weight's own gradient and state, as in Adam or SGD, so that it can run on any shard.
pub trait ElementWise: Send + Sync {
    /// Returns how many state values the optimizer keeps for each weight, such as 2 for Adam. The limit is 16, and the
    /// values start at zero.
    fn moments(&self) -> usize;

    /// Updates a chunk of one variable's `weights` and their `moments` in place, from a `gradient` that is already
    /// averaged over the ranks and clipped. Several threads may call this at once, on different chunks.
    ///
    /// All slices have the same length. They may end in padding, whose gradient is zero and whose results are ignored.
    fn update(
        &self,
        step: StepOf<'_>,
        weights: &mut [f32],
        gradient: &[f32],
        moments: &mut [&mut [f32]],
    );
}

/// Tells [`ElementWise::update`] which variable and which optimizer step it is working on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepOf<'a> {
    /// The variable that the weights belong to.
    pub variable: &'a Variable,
    /// How many times the variable has been updated, including this time, like Adam's `step`. It starts at 1.
    pub number: u64,
    /// The learning rate.
    pub lr: f64,
}

pub(super) struct Optimizer {
    pub(super) config: OptimizerConfig,
    /// Takes the place of the one that the settings name.
    pub(super) own: Option<Arc<dyn ElementWise>>,
}

impl Optimizer {
    pub(super) fn moments(&self) -> usize {
        self.own.as_ref().map_or(self.config.method().moments(), |own| own.moments())
    }

    pub(super) fn name(&self) -> &'static str {
        if self.own.is_some() { "own" } else { self.config.method().name() }
    }

    /// Updates with `kernels`. A user's optimizer takes values on the host, and runs on its threads.
    pub(super) fn apply(
        &self,
        kernels: &dyn Kernels,
        compute: &Compute,
        step: StepOf<'_>,
        gradient_scale: f64,
        update: Update<'_>,
    ) -> Result<()> {
        let Some(own) = &self.own else {
            let decay = self.config.decay_of(&step.variable.shape);
            let rates = Rates { lr: step.lr, gradient_scale };
            return kernels.update(self.config.method().step(decay, step.number, rates), update);
        };
        let (weights, gradient) = (update.weights.host::<f32>()?, update.gradient.host::<f32>()?);
        let moments = update.moments.host::<f32>()?.chunks_mut(weights.len().max(1));
        let mut moments = Vec::from_iter(moments.map(|moment| moment.chunks_mut(TASK)));
        let tasks = weights.chunks_mut(TASK).zip(gradient.chunks(TASK));
        let tasks =
            tasks.map(|task| (task, Vec::from_iter(moments.iter_mut().filter_map(Iterator::next))));
        compute.host.threads().map(tasks, |((weights, gradient), mut moments)| {
            let scaled = Vec::from_iter(gradient.iter().map(|it| it * gradient_scale as f32));
            own.update(step, weights, &scaled, &mut moments);
        });
        update.working.map_or(Ok(()), |working| kernels.copy(weights[..].into(), working))
    }
}
