//! The update of one shard: by our AdamW or SGD, or by a user's optimizer.

use std::sync::Arc;

use rankwise_engine::kernel::narrow::{narrow, words};
use rankwise_engine::update::{Rates, TASK};

use crate::DType;
use crate::config::OptimizerConfig;
use crate::pool::Pool;
use crate::sync::Variable;

/// A block is narrowed while it is still in the first cache.
const BLOCK: usize = 2048;

/// An optimizer in which a weight's update depends only on its own gradient and state, so that it can
/// run on any part of a variable.
pub trait ElementWise: Send + Sync {
    /// How many numbers it keeps for each weight, at most 16. They start at zero.
    fn moments(&self) -> usize;

    /// Updates some weights and their moments, from their mean gradient after clipping. All slices
    /// have one length. They may end in padding, which has a gradient of zero and is never read.
    fn update(
        &self,
        step: StepOf<'_>,
        weights: &mut [f32],
        gradient: &[f32],
        moments: &mut [&mut [f32]],
    );
}

/// Which step an [`ElementWise`] is taking.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepOf<'a> {
    /// The variable that the weights are of.
    pub variable: &'a Variable,
    /// How often that has been updated, this time included.
    pub number: u64,
    /// The learning rate.
    pub lr: f64,
}

pub(super) struct Rule {
    pub(super) config: OptimizerConfig,
    pub(super) own: Option<Arc<dyn ElementWise>>,
}

/// What one update works on.
pub(super) struct Shard<'a> {
    pub(super) weights: &'a mut [f32],
    pub(super) gradient: &'a [f32],
    /// One after another.
    pub(super) moments: &'a mut [f32],
    /// Gets the new weights, unless they are their own working copy.
    pub(super) working: Option<(DType, &'a mut [f32])>,
}

impl Rule {
    pub(super) fn moments(&self) -> usize {
        self.own.as_ref().map_or(self.config.method().moments(), |own| own.moments())
    }

    pub(super) fn name(&self) -> &'static str {
        if self.own.is_some() { "own" } else { self.config.method().name() }
    }

    /// Scales, updates and narrows in one pass over memory.
    pub(super) fn apply(
        &self,
        pool: &Pool,
        step: StepOf<'_>,
        gradient_scale: f64,
        shard: Shard<'_>,
    ) {
        let Shard { weights, gradient, moments, working } = shard;
        let decay = self.config.decay_of(&step.variable.shape);
        let kernel =
            self.config.method().kernel(decay, step.number, Rates { lr: step.lr, gradient_scale });
        let dtype = working.as_ref().map_or(DType::F32, |(dtype, _)| *dtype);
        let mut working = working.map(|(_, words_out)| words_out.chunks_mut(words(dtype, TASK)));
        let mut moments =
            Vec::from_iter(moments.chunks_mut(weights.len().max(1)).map(|it| it.chunks_mut(TASK)));
        let tasks = weights.chunks_mut(TASK).zip(gradient.chunks(TASK)).map(|task| {
            (
                task,
                Vec::from_iter(moments.iter_mut().filter_map(Iterator::next)),
                working.as_mut().and_then(Iterator::next),
            )
        });
        pool.map(tasks, |((weights, gradient), mut moments, mut working)| {
            let block = if working.is_some() && self.own.is_none() { BLOCK } else { TASK };
            for (index, (weights, gradient)) in
                weights.chunks_mut(block).zip(gradient.chunks(block)).enumerate()
            {
                let (start, len) = (index * block, weights.len());
                let mut moments = moments.iter_mut().map(|moment| &mut moment[start..][..len]);
                match &self.own {
                    None => kernel.apply(weights, gradient, [moments.next(), moments.next()]),
                    Some(own) => {
                        let scaled =
                            Vec::from_iter(gradient.iter().map(|it| it * gradient_scale as f32));
                        own.update(step, weights, &scaled, &mut Vec::from_iter(moments));
                    }
                }
                if let Some(working) = &mut working {
                    narrow(
                        dtype,
                        weights,
                        &mut working[words(dtype, start)..][..words(dtype, len)],
                    );
                }
            }
        });
    }
}
