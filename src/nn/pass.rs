//! One forward and backward pass, and the bridge from our ops to candle's autograd.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::sync::Arc;

use candle_core::{CpuStorage, CustomOp2, DType, Device, Layout, Shape, Storage, Tensor, Var};
use parking_lot::Mutex;

use super::data_parallel::to_host;
use super::ops::Op;
use super::parameters::Store;
use super::{Form, Keeper, Parameter, Result};
use crate::pool::Pool;

/// What a pass's ops share.
pub(super) struct Tape {
    store: Arc<Store>,
    state: Mutex<TapeState>,
}

struct TapeState {
    /// For each parameter, the ops that have used it and have not yet run backward.
    open_uses: Vec<usize>,
    /// Whether a gradient travels after its last use in this pass.
    is_reduced: bool,
}

impl Tape {
    pub(super) fn pool(&self) -> &Pool {
        &self.store.pool
    }

    /// Lets an op store its gradient for `parameter`, or add to the one there if the flag is set.
    pub(super) fn gradient(
        &self,
        parameter: &Parameter,
        write: impl FnOnce(&mut [f32], bool) -> candle_core::Result<()>,
    ) -> candle_core::Result<()> {
        let mut outcome = Ok(());
        self.close_use(parameter, |keeper| {
            keeper.write(parameter.index, |slot, adds| outcome = write(slot, adds))
        })?;
        outcome
    }

    /// Ends one use of `parameter` with its gradient. A tied one travels only once all have ended.
    pub(super) fn close_use(
        &self,
        parameter: &Parameter,
        add: impl FnOnce(&mut Keeper) -> crate::Result<()>,
    ) -> candle_core::Result<()> {
        let mut keeper = self.store.keeper.lock();
        add(&mut keeper).map_err(candle_core::Error::wrap)?;
        let mut state = self.state.lock();
        let uses = &mut state.open_uses[parameter.index];
        *uses = uses.saturating_sub(1);
        if *uses == 0 && state.is_reduced {
            keeper.ready(parameter.index).map_err(candle_core::Error::wrap)?;
        }
        Ok(())
    }
}

/// One forward and backward pass over some rows. Its methods are the ops that models are made of.
/// They take and give `f32` tensors of the shape `[tokens, width]`, and mix with candle's own ops.
pub struct Pass {
    pub(super) tape: Arc<Tape>,
    pub(super) form: Form,
    /// An input of every fused op. Autograd skips an op none of whose inputs lead to a variable.
    pub(super) anchor: Var,
    /// In the plain form, the parameters that have been used, as variables.
    variables: Mutex<BTreeMap<usize, Var>>,
}

impl Pass {
    pub(super) fn new(store: Arc<Store>, form: Form) -> Result<Self> {
        let state = TapeState { open_uses: vec![0; store.variables.len()], is_reduced: false };
        let tape = Arc::new(Tape { store, state: Mutex::new(state) });
        let anchor = Var::zeros((1, 1), DType::F32, &Device::Cpu)?;
        Ok(Self { tape, form, anchor, variables: Mutex::default() })
    }

    /// Has the plain form use these, by the parameter's index, in place of copies of its own.
    pub(super) fn with_variables(self, variables: &[Var]) -> Self {
        Self { variables: Mutex::new(variables.iter().cloned().enumerate().collect()), ..self }
    }

    /// Adds the gradients of `loss` to the step's, for a micro-batch that is not the last.
    pub fn accumulate(self, loss: &Tensor) -> Result<()> {
        let store = self.tape.store.clone();
        let is_reduced = store.keeper.lock().reduces_each_pass();
        self.run_backward(loss, is_reduced)?;
        Ok(store.keeper.lock().next_micro_batch()?)
    }

    /// Adds the step's last gradients. In the fused form, each travels as soon as the backward
    /// pass has left it behind. At stage 3 all ranks must run it, and candle skips it for `loss * 0.0`:
    /// multiply by a tensor of zeros instead.
    pub fn backward(self, loss: &Tensor) -> Result<()> {
        self.run_backward(loss, true)
    }

    fn run_backward(self, loss: &Tensor, is_reduced: bool) -> Result<()> {
        let keeper = &self.tape.store.keeper;
        let unused: Vec<_> = {
            let mut state = self.tape.state.lock();
            state.is_reduced = is_reduced;
            (0..state.open_uses.len())
                .filter(|&index| is_reduced && state.open_uses[index] == 0)
                .collect()
        };
        // They must not hold up the gradients behind them.
        unused.into_iter().try_for_each(|index| keeper.lock().ready(index))?;
        let gradients = loss.backward()?;
        for (index, variable) in self.variables.into_inner().into_iter().rev() {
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
        let mut state = self.tape.state.lock();
        parameters.iter().for_each(|parameter| state.open_uses[parameter.index] += 1);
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
                op.plain(&input.to_device(device)?, &weights.collect::<Result<Vec<_>>>()?)?
            }
            Form::Fused => {
                let fused = Fused { op, tape: self.tape.clone(), shape };
                input.contiguous()?.apply_op2(&self.anchor, fused)?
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

struct Fused<O> {
    op: O,
    tape: Arc<Tape>,
    shape: Shape,
}

fn values<'a>(storage: &'a CpuStorage, layout: &Layout) -> candle_core::Result<&'a [f32]> {
    let Some((start, end)) = layout.contiguous_offsets() else {
        candle_core::bail!("a fused op needs contiguous tensors")
    };
    Ok(&storage.as_slice()?[start..end])
}

fn with_values<R>(
    tensor: &Tensor,
    read: impl FnOnce(&[f32]) -> candle_core::Result<R>,
) -> candle_core::Result<R> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { candle_core::bail!("fused ops run on the CPU") };
    read(values(storage, layout)?)
}

impl<O: Op> CustomOp2 for Fused<O> {
    fn name(&self) -> &'static str {
        std::any::type_name::<O>()
    }

    fn cpu_fwd(
        &self,
        input: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        let mut output = vec![0.0; self.shape.elem_count()];
        let width = layout.shape().dims2()?.1;
        self.op.forward(self.tape.pool(), values(input, layout)?, width, &mut output)?;
        Ok((CpuStorage::F32(output), self.shape.clone()))
    }

    fn bwd(
        &self,
        input: &Tensor,
        _: &Tensor,
        _: &Tensor,
        output_gradient: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>)> {
        let (mut gradient, width) = (vec![0.0; input.elem_count()], input.dims2()?.1);
        with_values(input, |input| {
            with_values(output_gradient, |output_gradient| {
                self.op.backward(&self.tape, input, width, output_gradient, &mut gradient)
            })
        })?;
        Ok((Some(Tensor::from_vec(gradient, input.shape(), &Device::Cpu)?), None))
    }
}
