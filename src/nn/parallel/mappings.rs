//! Differentiable collectives over the tensor-parallel ranks, like those in Megatron's `tensor_parallel.mappings`. Use
//! them to build parallel layers of your own.
//!
//! | function | forward | backward |
//! |---|---|---|
//! | [`copy`] | nothing | all-reduce |
//! | [`reduce`] | all-reduce | nothing |
//! | [`scatter`] | keeps this rank's share | all-gather |
//! | [`gather`] | all-gather | keeps this rank's share |
//! | [`all_gather`] | all-gather | reduce-scatter |
//! | [`reduce_scatter`] | reduce-scatter | all-gather |
//!
//! The ranks' shares of an axis may differ in length, but none may be empty. Values are sent as `f32`. With the feature
//! `candle-cuda`, tensors on a GPU stay there.

use candle_core::shape::Dim;
use candle_core::{Error, Result, Tensor, bail};

use crate::Mesh;
use crate::nn::autograd;
use crate::nn::data_parallel::{fits_f32, to_host};
use crate::ops::exchange::{Collective, Exchange, Mapping, Values};
use crate::params::Compute;
use crate::sync::Variable;

/// Returns `tensor` unchanged, and sums its gradient over the tensor-parallel ranks in the backward pass. Use it where
/// all ranks hold the same tensor but compute different things from it, like Megatron's
/// `copy_to_tensor_model_parallel_region`.
pub fn copy(mesh: &Mesh, tensor: &Tensor) -> Result<Tensor> {
    pair(
        &Exchange::undivided(mesh),
        Mapping { forward: Collective::Identity, backward: Collective::AllReduce },
        tensor,
        0,
    )
}

/// Sums `tensor` over the tensor-parallel ranks, like Megatron's `reduce_from_tensor_model_parallel_region`. The
/// gradient passes through unchanged, so all ranks must compute the same thing from the sum.
pub fn reduce(mesh: &Mesh, tensor: &Tensor) -> Result<Tensor> {
    pair(
        &Exchange::undivided(mesh),
        Mapping { forward: Collective::AllReduce, backward: Collective::Identity },
        tensor,
        0,
    )
}

/// Returns this rank's [`share`](Mesh::share) along `dim` of a tensor that is equal on all tensor-parallel ranks, like
/// Megatron's `scatter_to_tensor_model_parallel_region`. The backward pass all-gathers the gradient.
pub fn scatter(mesh: &Mesh, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    along(
        mesh,
        Mapping { forward: Collective::Split, backward: Collective::AllGather },
        tensor,
        dim,
    )
}

/// Concatenates the tensor-parallel ranks' tensors along `dim`, like Megatron's
/// `gather_from_tensor_model_parallel_region`. The backward pass keeps this rank's share of the gradient, so all ranks
/// must compute the same thing from the result. If they do not, use [`all_gather`].
pub fn gather(mesh: &Mesh, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    along(
        mesh,
        Mapping { forward: Collective::AllGather, backward: Collective::Split },
        tensor,
        dim,
    )
}

/// Concatenates the tensor-parallel ranks' tensors along `dim`, like Megatron's `gather_from_sequence_parallel_region`.
/// The backward pass reduce-scatters the gradient, so use it where the ranks compute different things from the result.
/// If they compute the same, use [`gather`].
pub fn all_gather(mesh: &Mesh, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    along(
        mesh,
        Mapping { forward: Collective::AllGather, backward: Collective::ReduceScatter },
        tensor,
        dim,
    )
}

/// Sums `tensor` over the tensor-parallel ranks and returns this rank's [`share`](Mesh::share) of the sum along `dim`,
/// like Megatron's `reduce_scatter_to_sequence_parallel_region`. The backward pass all-gathers the gradient.
pub fn reduce_scatter(mesh: &Mesh, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
    along(
        mesh,
        Mapping { forward: Collective::ReduceScatter, backward: Collective::AllGather },
        tensor,
        dim,
    )
}

pub(super) fn along(
    mesh: &Mesh,
    mapping: Mapping,
    tensor: &Tensor,
    dim: impl Dim,
) -> Result<Tensor> {
    let dim = dim.to_index(tensor.shape(), "a parallel op")?;
    pair(&Exchange::before(mapping.forward, mesh, tensor.dim(dim)?)?, mapping, tensor, dim)
}

pub(super) fn pair(
    exchange: &Exchange,
    mapping: Mapping,
    tensor: &Tensor,
    dim: usize,
) -> Result<Tensor> {
    if exchange.mesh.tensor().is_none() {
        return Ok(tensor.clone());
    }
    let (output, exchange) =
        (start_on(exchange, mapping.forward, tensor, dim)?()?, exchange.clone());
    autograd::function(&[tensor], &output, move |upstream| {
        Ok(vec![Some(start_on(&exchange, mapping.backward, upstream, dim)?()?)])
    })
}

/// A weight whose gradient, if it `is_summed`, is the sum over the ranks that hold the same slice.
pub(in crate::nn) fn shared(
    mesh: &Mesh,
    weight: &Tensor,
    variable: &Variable,
    is_summed: bool,
) -> Result<Tensor> {
    match variable.slice() {
        _ if !is_summed || !weight.track_op() => Ok(weight.clone()),
        None => copy(mesh, weight),
        Some(slice) => {
            let after = variable.whole_shape()[slice.axis] - slice.range().end;
            let whole = weight.pad_with_zeros(slice.axis, slice.start, after)?;
            copy(mesh, &whole)?.narrow(slice.axis, slice.start, slice.len)
        }
    }
}

/// Begins `collective` on the axis `dim` of a tensor. What it returns waits, and gives a detached result.
pub(super) fn start_on(
    exchange: &Exchange,
    collective: Collective,
    tensor: &Tensor,
    dim: usize,
) -> Result<impl FnOnce() -> Result<Tensor> + use<>> {
    let (mut tensor, mut moving) = (tensor.detach(), None);
    if collective == Collective::Split {
        tensor = tensor.narrow(dim, exchange.own().start, exchange.own().len())?;
    } else if collective != Collective::Identity && exchange.mesh.tensor().is_some() {
        if !fits_f32(&tensor) {
            bail!("parallel layers take f32, f16 and bf16, not {:?}", tensor.dtype());
        }
        let rows = if dim == 0 { tensor.clone() } else { tensor.transpose(0, dim)? };
        let mut shape = rows.dims().to_vec();
        let matrix = [shape.first().copied().unwrap_or(1), shape.iter().skip(1).product()];
        shape.iter_mut().take(1).for_each(|rows| *rows = exchange.rows_after(collective, *rows));
        moving = Some(start_rows(exchange, collective, &rows, matrix, shape)?);
    }
    Ok(move || {
        let Some(wait) = moving else { return Ok(tensor) };
        if dim == 0 { wait()? } else { wait()?.transpose(0, dim)?.contiguous()? }
            .to_dtype(tensor.dtype())
    })
}

/// Waits for a collective's result in `f32`.
type Waiter = Box<dyn FnOnce() -> Result<Tensor> + Send>;

/// Begins `collective` on `rows`, which have the shape `matrix` as a matrix, for a result of `shape`.
fn start_rows(
    exchange: &Exchange,
    collective: Collective,
    rows: &Tensor,
    matrix: [usize; 2],
    shape: Vec<usize>,
) -> Result<Waiter> {
    #[cfg(feature = "candle-cuda")]
    if let Some(group) = exchange.mesh.tensor().filter(|_| rows.device().is_cuda()) {
        use candle_core::DType::F32;
        // An all-reduce works in place, so it needs a copy of its own.
        let input = rows.to_dtype(F32)?.force_contiguous()?;
        let output =
            (collective != Collective::AllReduce).then(|| Tensor::zeros(shape, F32, rows.device()));
        let (output, lend) = (output.transpose()?, |it| {
            crate::nn::device_buffer::<f32>(group, it).map_err(Error::wrap)
        });
        let (from, to) = (lend(&input)?, output.as_ref().map(lend).transpose()?);
        let bytes = (from.len() + to.as_ref().map_or(0, |to| to.len())) * size_of::<f32>();
        group.runtime().waiting().may_block().map_err(Error::wrap)?;
        let group = rankwise_engine::wait::block_on(group.room(bytes), std::time::Duration::ZERO);
        let ended = exchange.launch(&group, collective, from, to, matrix[1]);
        let wait = move || ended().map(|_| output.unwrap_or(input)).map_err(Error::wrap);
        if exchange.mesh.config().async_communication {
            return Ok(Box::new(wait));
        }
        return wait().map(|result| Box::new(|| Ok(result)) as _);
    }
    let (values, device) = (crate::ops::Tensor::from(to_host(rows)?), rows.device().clone());
    let compute = Compute::on_host(1).map_err(Error::wrap)?;
    let start = || exchange.start(&compute, collective, Values::Owned(values.reshape(matrix)?));
    let transfer = start().map_err(Error::wrap)?;
    Ok(Box::new(move || {
        let wait = || transfer.wait()?.into_tensor(&*compute.kernels)?.into_vec();
        Tensor::from_vec(wait().map_err(Error::wrap)?, shape, &device)
    }))
}
