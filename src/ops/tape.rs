//! The backward steps of one pass, in a list.

use std::sync::Arc;

use super::recompute::{Activation, Exported, Recompute};
use super::{Context, Error, Op, Result, Tensor, View};
use crate::DType;
use crate::params::Compute;

/// Runs the block of this number on a tape.
type Block<'a> = Box<dyn Fn(&mut Tape<'a>, usize) -> Result<()> + 'a>;

enum Step<'a> {
    Op {
        op: Box<dyn Op>,
        input: Arc<Tensor>,
    },
    /// The steps of a branch whose result was added to its input.
    Residual(Vec<Step<'a>>),
    Blocks(Recompute<Checkpointed>, Block<'a>),
}

/// A chain of ops, each on the result of the one before.
pub(crate) struct Tape<'a> {
    pub(crate) context: &'a Context,
    value: Arc<Tensor>,
    /// `None` if no backward pass is to run from it.
    steps: Option<Vec<Step<'a>>>,
    /// Whether it runs a block again, whose uses of parameters have been counted.
    is_again: bool,
}

impl<'a> Tape<'a> {
    /// Starts from `input`. Unless it `records`, it keeps nothing for a backward pass.
    pub(crate) fn new(context: &'a Context, input: impl Into<Arc<Tensor>>, records: bool) -> Self {
        Self { context, value: input.into(), steps: records.then(Vec::new), is_again: false }
    }

    /// The result so far.
    pub(crate) fn value(&self) -> &Arc<Tensor> {
        &self.value
    }

    /// Takes the result away, which the backward pass does not need.
    pub(crate) fn take_value(&mut self) -> crate::Result<Tensor> {
        owned(self.context, std::mem::take(&mut self.value))
    }

    /// The rows of that result.
    pub(crate) fn rows(&self) -> usize {
        self.value.shape()[0]
    }

    fn record(&mut self, step: Step<'a>) {
        if let Some(steps) = &mut self.steps {
            steps.push(step);
        }
    }

    pub(crate) fn apply(&mut self, mut op: impl Op) -> Result<()> {
        op.check(self.value.shape())?;
        if !self.is_again {
            self.context.open_uses(op.parameters());
        }
        let output = op.forward(self.context, self.value.view())?;
        let input = std::mem::replace(&mut self.value, output.into());
        op.kept_output().into_iter().for_each(|place| *place = self.value.clone());
        let input = if op.needs_input() { input } else { Arc::default() };
        self.record(Step::Op { op: Box::new(op), input });
        Ok(())
    }

    /// Replaces the result by a step that has no backward pass, on a tape that does not record.
    pub(crate) fn map(&mut self, step: impl FnOnce(View<'_>) -> Result<Tensor>) -> Result<()> {
        if self.steps.is_some() {
            super::bail!("this step has no backward pass");
        }
        self.value = step(self.value.view())?.into();
        Ok(())
    }

    /// Adds what `branch` makes of the result to it.
    pub(crate) fn residual(&mut self, branch: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut inner = Self {
            is_again: self.is_again,
            ..Self::new(self.context, self.value.clone(), self.steps.is_some())
        };
        branch(&mut inner)?;
        let mut sum = owned(self.context, inner.value)?;
        self.context.kernels().add(self.value.view(), sum.view_mut())?;
        self.value = sum.into();
        self.record(Step::Residual(inner.steps.unwrap_or_default()));
        Ok(())
    }

    /// Runs `count` blocks in turn. From `memory_optimization_level` 2, only their inputs are kept.
    pub(crate) fn blocks(
        &mut self,
        count: usize,
        block: impl Fn(&mut Self, usize) -> Result<()> + 'a,
    ) -> Result<()> {
        let context = self.context;
        if context.mesh().level() < 2 || self.steps.is_none() {
            return (0..count).try_for_each(|index| block(self, index));
        }
        let first =
            Checkpointed { value: self.value.clone(), compute: context.params.compute.clone() };
        let (last, recompute) = Recompute::forward(
            context.mesh(),
            context.params.offload.as_ref(),
            first,
            count,
            |index, input| {
                let mut tape =
                    Self { is_again: self.is_again, ..Self::new(context, input.value, false) };
                block(&mut tape, index).map(|()| Checkpointed { value: tape.value, ..input })
            },
        )?;
        self.value = last.value;
        self.record(Step::Blocks(recompute, Box::new(block)));
        Ok(())
    }

    /// Takes the gradient of the result, and gives that of the input. It must run within
    /// [`Context::backward`].
    pub(crate) fn backward(self, gradient: Tensor) -> Result<Tensor> {
        drop(self.value);
        let gradient = Self::unwind(self.context, self.steps.unwrap_or_default(), gradient.into())?;
        Ok(owned(self.context, gradient)?)
    }

    /// Each step frees what it has kept as soon as it has run.
    fn unwind(
        context: &'a Context,
        steps: Vec<Step<'a>>,
        gradient: Arc<Tensor>,
    ) -> Result<Arc<Tensor>> {
        steps.into_iter().rev().try_fold(gradient, |upstream, step| match step {
            Step::Op { mut op, input } => {
                Ok(context.op_backward(&mut *op, input.view(), upstream.view())?.into())
            }
            Step::Residual(steps) => {
                let mut sum = owned(context, Self::unwind(context, steps, upstream.clone())?)?;
                context.kernels().add(upstream.view(), sum.view_mut())?;
                Ok(sum.into())
            }
            Step::Blocks(mut recompute, block) => {
                recompute.backward(upstream, |index, input, upstream| {
                    let mut tape = Self { is_again: true, ..Self::new(context, input.value, true) };
                    block(&mut tape, index)?;
                    drop(tape.value);
                    Self::unwind(context, tape.steps.unwrap_or_default(), upstream)
                })
            }
        })
    }
}

/// The tensor itself, or a copy if it is shared.
fn owned(context: &Context, tensor: Arc<Tensor>) -> crate::Result<Tensor> {
    Arc::try_unwrap(tensor).or_else(|shared| context.kernels().cast(shared.view(), shared.dtype()))
}

/// A block's input, with its device.
#[derive(Clone)]
struct Checkpointed {
    value: Arc<Tensor>,
    compute: Compute,
}

impl Activation for Checkpointed {
    type Form = (Compute, DType, [usize; 2]);
    type Error = Error;

    fn export(&self) -> Result<Option<Exported<Self::Form>>> {
        let (view, compute) = (self.value.view(), &self.compute);
        Ok(Some(Exported {
            words: compute.kernels.cast(view, view.dtype())?.into_words(),
            form: (compute.clone(), view.dtype(), view.shape()),
            is_from_gpu: compute.has_streams,
        }))
    }

    fn import(words: Tensor, (compute, dtype, shape): Self::Form) -> Result<Self> {
        Ok(Self { value: words.reinterpret(dtype, shape)?.into(), compute })
    }
}
