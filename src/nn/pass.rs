//! One forward and backward pass.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Storage, Tensor, TensorId, Var, bail};
use parking_lot::Mutex;

use super::autograd::{self, Output};
use super::parameters::to_tensor;
use super::plain::Plain;
use super::recompute::{self, Run};
use super::{Form, Result};
use crate::Mesh;
use crate::ops::{self, Context, Op, Param, Params, View};

/// The forward and backward pass of one micro-batch, started by [`Parameters::pass`](super::Parameters::pass). Its
/// methods are the ops that a model is built from. They take and return `f32` tensors of the shape `[tokens, width]`,
/// and can be mixed with candle's own ops. With [`Form::Fused`], those tensors must be on the CPU.
///
/// On a [`Mesh`] with `sequence_parallel`, a rank has only its [`share`](Mesh::share) of the tokens, except between a
/// [`column_linear`](Self::column_linear) and a [`row_linear`](Self::row_linear).
pub struct Pass {
    pub(super) context: Arc<Context>,
    pub(super) form: Form,
    /// An input of every fused op. Autograd skips an op none of whose inputs lead to a variable.
    pub(super) anchor: Var,
    /// In the plain form, the copies of the parameters that have been used.
    variables: Arc<Mutex<BTreeMap<usize, (Param, Tensor)>>>,
    /// Whether it runs a block again, whose uses have been counted.
    is_again: bool,
    /// Within a [`residual`](Self::residual), the fused ops that have run.
    branch: Option<Mutex<Vec<BranchOp>>>,
}

/// A fused op that has run, until a residual takes it over.
type Node = Arc<Mutex<Option<Box<dyn Op>>>>;

struct BranchOp {
    node: Node,
    input: Tensor,
    output: TensorId,
}

impl Pass {
    pub(super) fn new(params: Arc<Params>, form: Form) -> Result<Self> {
        let context = Arc::new(Context::new(params, None));
        let anchor = Var::zeros((1, 1), DType::F32, &Device::Cpu)?;
        Ok(Self { context, form, anchor, variables: Arc::default(), is_again: false, branch: None })
    }

    /// Has the plain form use these, by the parameter's index, in place of copies of its own.
    pub(super) fn with_variables(self, variables: &[Tensor]) -> Self {
        *self.variables.lock() =
            self.context.params.iter().zip(variables.iter().cloned()).enumerate().collect();
        self
    }

    /// A handle to the same pass, outside any branch.
    fn twin(&self) -> Self {
        Self {
            context: self.context.clone(),
            form: self.form.clone(),
            anchor: self.anchor.clone(),
            variables: self.variables.clone(),
            is_again: self.is_again,
            branch: None,
        }
    }

    /// Returns the mesh over which the model's parameters are distributed.
    pub fn mesh(&self) -> &Mesh {
        self.context.mesh()
    }

    /// Runs a model's `count` blocks in sequence. `block` gets the pass, the block's index and the previous block's
    /// output, or `input` for the first block.
    ///
    /// At `memory_optimization_level` 2 and above this is gradient checkpointing: only the blocks' inputs are kept, and
    /// the backward pass reruns `block`. It must then give the same result, and must not capture a tensor that an op of
    /// this pass has made.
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

    /// Computes the residual connection `input + branch(input)`. If the branch is a chain of fused ops, each on the
    /// result of the one before, this is faster and keeps fewer activations than `+`.
    ///
    /// Tensors made inside the branch must not contribute to the loss in any other way, or the backward pass may fail.
    pub fn residual(
        &self,
        input: &Tensor,
        branch: impl FnOnce(&Self, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let inner = Self { branch: Some(Mutex::default()), ..self.twin() };
        let output = branch(&inner, input)?;
        let ran = inner.branch.map(Mutex::into_inner).unwrap_or_default();
        let end = ran
            .iter()
            .try_fold(input.id(), |last, it| (it.input.id() == last).then_some(it.output));
        if ran.is_empty() || end != Some(output.id()) || output.shape() != input.shape() {
            return Ok((input.to_device(output.device())? + output)?);
        }
        let take_over =
            |op: BranchOp| (Node::new(Mutex::new(op.node.lock().take())), op.input.detach());
        let (chain, context) =
            (Vec::from_iter(ran.into_iter().map(take_over)), self.context.clone());
        let add = |one: &[f32], other: &[f32]| {
            Ok(one.iter().zip(other).map(|(one, other)| one + other).collect())
        };
        let sum = with_slice(input, |input| with_slice(&output, |output| add(input, output)))?;
        let sum = Output::Values(sum, input.shape().clone());
        Ok(autograd::function(&[&self.anchor, input], sum, move |upstream| {
            let mut steps = chain.iter().rev();
            let gradient = steps.try_fold(upstream.clone(), |it, (node, input)| {
                backward(&context, node, input, &it)
            })?;
            Ok(vec![None, Some((gradient + upstream.detach())?)])
        })?)
    }

    /// Runs the backward pass of `loss` and adds the gradients to the current step's. Use it for gradient accumulation,
    /// on every micro-batch but the last, which takes [`backward`](Self::backward).
    pub fn accumulate(self, loss: &Tensor) -> Result<()> {
        self.run_backward(loss, None, false).map(drop)
    }

    /// Like [`accumulate`](Self::accumulate), but for a stage of a [`Pipeline`](crate::pipeline::Pipeline): it also
    /// returns the gradient of the stage's `input`. In every stage but the last, pass `sum(output * output_gradient)`
    /// as `loss`.
    pub fn accumulate_stage(self, loss: &Tensor, input: &Var) -> Result<Tensor> {
        Ok(self.run_backward(loss, Some(input), false)?.map_or_else(|| input.zeros_like(), Ok)?)
    }

    /// Ends the pass without a backward pass, as in an evaluation. At ZeRO stage 3, all ranks must call it.
    pub fn discard(self) -> Result<()> {
        Ok(self.context.discard()?)
    }

    /// Runs the backward pass of `loss` for the last micro-batch of a step. With [`Form::Fused`], gradients are sent as
    /// they become complete, which overlaps communication with the backward pass as in DDP.
    ///
    /// At ZeRO stage 3, all ranks must run the backward pass. candle skips it for `loss * 0.0`, so to zero a rank's
    /// loss, multiply by a tensor of zeros instead.
    pub fn backward(self, loss: &Tensor) -> Result<()> {
        self.run_backward(loss, None, true).map(drop)
    }

    /// Gives the gradient of `input`, if it has one.
    fn run_backward(
        self,
        loss: &Tensor,
        input: Option<&Var>,
        is_last: bool,
    ) -> Result<Option<Tensor>> {
        let mut of_input = None;
        self.context.backward::<super::Error>(is_last, || {
            let gradients = loss.backward()?;
            of_input = input.and_then(|input| gradients.get(input)).cloned();
            for (parameter, copy) in std::mem::take(&mut *self.variables.lock()).into_values().rev()
            {
                add_gradient(&self.context, &parameter, gradients.get(&copy))?;
            }
            Ok(())
        })?;
        Ok(of_input)
    }

    /// Counts a use of each, which the backward pass is to end.
    pub(super) fn open_uses(&self, parameters: &[Param]) -> Result<()> {
        self.context.check_owner(parameters)?;
        if !self.is_again {
            self.context.open_uses(parameters);
        }
        Ok(())
    }

    /// Runs `op` on `input`, or on nothing if the op brings its own.
    pub(super) fn apply(&self, mut op: impl Plain, input: Option<&Tensor>) -> Result<Tensor> {
        let input = input.unwrap_or(&self.anchor);
        let (tokens, width) = input.dims2()?;
        if tokens == 0 || width == 0 {
            return Err(candle_core::Error::Msg("the input is empty".to_owned()).into());
        }
        op.check([tokens, width])?;
        if let Form::Plain(device) = &self.form {
            return Ok(op.plain(
                self.mesh(),
                &input.to_device(device)?,
                &self.copies(op.parameters(), device)?,
            )?);
        }
        self.open_uses(op.parameters())?;
        let (context, input) = (self.context.clone(), input.contiguous()?);
        let output = with_view(&context, &input, |input| op.forward(&context, input))?;
        if let Some(place) = op.kept_output() {
            *place = context.kernels().cast(output.view(), output.dtype())?.into();
        }
        let output = to_output(&context, output)?;
        let (node, detached) = (Node::new(Mutex::new(Some(Box::new(op)))), input.detach());
        let (own, is_source) = (node.clone(), input.id() == self.anchor.id());
        let output = autograd::function(&[&self.anchor, &input], output, move |upstream| {
            Ok(vec![
                None,
                Some(backward(&context, &own, &detached, upstream)?).filter(|_| !is_source),
            ])
        })?;
        if let Some(branch) = &self.branch {
            branch.lock().push(BranchOp { node, input, output: output.id() });
        }
        Ok(output)
    }

    /// For the plain form, the pass's one copy of each parameter, which counts as its one use.
    pub(super) fn copies(&self, parameters: &[Param], device: &Device) -> Result<Vec<Tensor>> {
        self.context.check_owner(parameters)?;
        let copy = |parameter: &Param| match self.variables.lock().entry(parameter.index) {
            Entry::Occupied(entry) => Ok(entry.get().1.clone()),
            Entry::Vacant(entry) => {
                self.context.open_uses(std::slice::from_ref(parameter));
                Ok(entry.insert((parameter.clone(), to_tensor(parameter, device, true)?)).1.clone())
            }
        };
        parameters.iter().map(copy).collect()
    }
}

/// Ends a use of `parameter` with the gradient that candle has found, if any.
pub(super) fn add_gradient(
    context: &Context,
    parameter: &Param,
    gradient: Option<&Tensor>,
) -> Result<()> {
    if let Some(gradient) = gradient {
        let mut store = context.params.store();
        store.with_reducer(|reducer| {
            Ok(super::interop::add_gradient(reducer, parameter.index, gradient))
        })??;
    }
    Ok(context.close_use(parameter, |_| Ok(()))?)
}

fn backward(
    context: &Context,
    node: &Node,
    input: &Tensor,
    upstream: &Tensor,
) -> candle_core::Result<Tensor> {
    let Some(op) = &mut *node.lock() else {
        bail!(
            "a tensor from within a residual's branch is used outside it; add the branch with `+`"
        )
    };
    let gradient = with_view(context, input, |input| {
        with_view(context, upstream, |upstream| context.op_backward(&mut **op, input, upstream))
    })?;
    let shape = gradient.shape().to_vec();
    let values = context.params.compute.take_vec(gradient).map_err(candle_core::Error::wrap)?;
    Tensor::from_vec(values, shape, &Device::Cpu)
}

/// Lends a matrix or a scalar to an op, on its device and in its type. With `f32` on the host that takes no copy.
fn with_view<R, E>(
    context: &Context,
    tensor: &Tensor,
    read: impl FnOnce(View<'_>) -> Result<R, E>,
) -> Result<R>
where
    super::Error: From<E>,
{
    let (compute, shape) = (&context.params.compute, tensor.dims().try_into().unwrap_or([1, 1]));
    with_slice(tensor, |values| {
        if tensor.rank() == 0 || compute.precision == crate::DType::F32 {
            return Ok(compute.with_uploaded(values, |view| Ok(read(view.reshape(shape)?)))??);
        }
        Ok(read(compute.to_device(ops::Tensor::from(values.to_vec()).reshape(shape)?)?.view())?)
    })
}

fn with_slice<R>(tensor: &Tensor, read: impl FnOnce(&[f32]) -> Result<R>) -> Result<R> {
    let tensor = tensor.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    match (&*storage, layout.contiguous_offsets()) {
        (Storage::Cpu(storage), Some((start, end))) => read(&storage.as_slice()?[start..end]),
        _ => Err(candle_core::Error::Msg("fused ops take tensors on the CPU".to_owned()).into()),
    }
}

/// An op's result for candle. A loss, which is one `f64`, becomes a scalar.
fn to_output(context: &Context, result: ops::Tensor) -> Result<Output> {
    if result.dtype() == crate::DType::F64 {
        let loss = context.kernels().to_host(result)?.view().to_f64()?;
        return Ok(Output::Values(vec![loss as f32], Shape::from(())));
    }
    let shape = Shape::from_dims(&result.shape());
    Ok(Output::Values(context.params.compute.take_vec(result)?, shape))
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pass").field("form", &self.form).finish_non_exhaustive()
    }
}
