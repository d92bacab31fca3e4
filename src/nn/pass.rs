//! One forward and backward pass.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor, Var};
use parking_lot::Mutex;

use super::data_parallel::to_host;
use super::fused::Fused;
use super::ops::Op;
use super::parameters::Store;
use super::recompute::{self, Run};
use super::residual::Link;
use super::tape::Tape;
use super::{Form, Parameter, Result};
use crate::Mesh;

/// One forward and backward pass over some rows. Its methods are the ops that models are made of.
/// They take and give `f32` tensors of the shape `[tokens, width]`, and mix with candle's own ops.
///
/// On a [`Mesh`] with `sequence_parallel`, a rank has only its [`share`](Mesh::share) of the tokens,
/// except between a [`column_linear`](Self::column_linear) and a [`row_linear`](Self::row_linear).
pub struct Pass {
    pub(super) tape: Arc<Tape>,
    pub(super) form: Form,
    /// An input of every fused op. Autograd skips an op none of whose inputs lead to a variable.
    pub(super) anchor: Var,
    /// In the plain form, the parameters that have been used, as variables.
    variables: Arc<Mutex<BTreeMap<usize, Var>>>,
    /// Whether it runs a block again, whose uses have been counted.
    is_again: bool,
    /// Within a [`residual`](Self::residual), the fused ops that have run.
    pub(super) branch: Option<Mutex<Vec<Link>>>,
}

impl Pass {
    pub(super) fn new(store: Arc<Store>, form: Form) -> Result<Self> {
        let tape = Arc::new(Tape::new(store));
        let anchor = Var::zeros((1, 1), DType::F32, &Device::Cpu)?;
        Ok(Self { tape, form, anchor, variables: Arc::default(), is_again: false, branch: None })
    }

    /// Has the plain form use these, by the parameter's index, in place of copies of its own.
    pub(super) fn with_variables(self, variables: &[Var]) -> Self {
        *self.variables.lock() = variables.iter().cloned().enumerate().collect();
        self
    }

    /// A handle to the same pass, outside any branch.
    pub(super) fn twin(&self) -> Self {
        Self {
            tape: self.tape.clone(),
            form: self.form.clone(),
            anchor: self.anchor.clone(),
            variables: self.variables.clone(),
            is_again: self.is_again,
            branch: None,
        }
    }

    /// The mesh of its parameters' keeper.
    pub fn mesh(&self) -> &Mesh {
        self.tape.mesh()
    }

    /// Runs a model's `count` blocks, each on the result of the one before. From
    /// `memory_optimization_level` 2, only their inputs are kept and the backward pass runs `block` again,
    /// so it must give the same result, and capture no tensor that one of our ops has made.
    pub fn blocks<F>(&self, input: &Tensor, count: usize, block: F) -> Result<Tensor>
    where
        F: Fn(&Self, usize, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    {
        let passes = [self.is_again, true].map(|is_again| Self { is_again, ..self.twin() });
        let run = move |Run { index, is_again }, input: &Tensor| {
            Ok(block(&passes[usize::from(is_again)], index, input)?)
        };
        let input =
            if let Form::Plain(device) = &self.form { &input.to_device(device)? } else { input };
        Ok(recompute::by_level(self.mesh(), input, count, run)?)
    }

    /// Adds the gradients of `loss` to the step's, for a micro-batch that is not the last.
    pub fn accumulate(self, loss: &Tensor) -> Result<()> {
        let store = self.tape.store.clone();
        let is_reduced = store.keeper.lock().reduces_each_pass();
        self.run_backward(loss, is_reduced)?;
        Ok(store.keeper.lock().next_micro_batch()?)
    }

    /// Ends a pass with no backward pass, as in an evaluation. At stage 3 all ranks must do so.
    pub fn discard(self) -> Result<()> {
        match &mut *self.tape.store.keeper.lock() {
            super::Keeper::Sharded(sharded) => Ok(sharded.forget_pass()?),
            super::Keeper::Replica(_) => Ok(()),
        }
    }

    /// Adds the step's last gradients. In the fused form, each travels as soon as the backward
    /// pass has left it behind. At stage 3 all ranks must run it, and candle skips it for `loss * 0.0`:
    /// multiply by a tensor of zeros instead.
    pub fn backward(self, loss: &Tensor) -> Result<()> {
        self.run_backward(loss, true)
    }

    fn run_backward(self, loss: &Tensor, is_reduced: bool) -> Result<()> {
        let keeper = &self.tape.store.keeper;
        self.tape.turn_back(is_reduced)?;
        let gradients = loss.backward()?;
        self.tape.settling(|| Ok(()))?;
        for (index, variable) in std::mem::take(&mut *self.variables.lock()).into_iter().rev() {
            if let Some(gradient) = gradients.get(&variable) {
                keeper.lock().add(index, &to_host(gradient)?)?;
            }
            if is_reduced {
                keeper.lock().ready(index)?;
            }
        }
        Ok(())
    }

    /// Counts a use of each, which the backward pass is to end.
    pub(super) fn open_uses(&self, parameters: &[Parameter]) -> Result<()> {
        if let Some(foreign) =
            parameters.iter().find(|it| !Arc::ptr_eq(&it.store, &self.tape.store))
        {
            return Err(
                candle_core::Error::Msg(format!("{foreign:?} belongs to another model")).into()
            );
        }
        if !self.is_again {
            self.tape.open_uses(parameters);
        }
        Ok(())
    }

    /// Runs `op` on `input`, or on nothing if the op brings its own.
    pub(super) fn apply(&self, op: impl Op, input: Option<&Tensor>) -> Result<Tensor> {
        let input = input.unwrap_or(&self.anchor);
        let (tokens, width) = input.dims2()?;
        if tokens == 0 || width == 0 {
            return Err(candle_core::Error::Msg("the input is empty".to_owned()).into());
        }
        let shape = op.output_shape(tokens, width)?;
        self.open_uses(op.parameters())?;
        Ok(match &self.form {
            Form::Plain(device) => {
                let weights = op.parameters().iter().map(|p| self.variable(p, device));
                let weights = weights.collect::<Result<Vec<_>>>()?;
                op.plain(self.mesh(), &input.to_device(device)?, &weights)?
            }
            Form::Fused => {
                let (op, input) = (Fused::new(op, self.tape.clone(), shape), input.contiguous()?);
                let output = input.apply_op2(&self.anchor, op.clone())?;
                if let Some(branch) = &self.branch {
                    branch.lock().push(Link { op, input, output: output.id() });
                }
                output
            }
        })
    }

    pub(super) fn variable(&self, parameter: &Parameter, device: &Device) -> Result<Tensor> {
        Ok(match self.variables.lock().entry(parameter.index) {
            Entry::Occupied(entry) => entry.get().as_tensor().clone(),
            Entry::Vacant(entry) => {
                entry.insert(Var::from_tensor(&parameter.to_tensor(device)?)?).as_tensor().clone()
            }
        })
    }
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pass").field("form", &self.form).finish_non_exhaustive()
    }
}
