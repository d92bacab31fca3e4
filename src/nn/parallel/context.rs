//! Context-parallel attention on candle's tensors.

use std::sync::Arc;

use candle_core::{DType, Error, Result, Tensor};
use parking_lot::Mutex;

use crate::nn::autograd;
use crate::ops::context_parallel::Layer;
use crate::ops::{self, Heads, Sequences};
use crate::params::Compute;
use crate::{Group, Mesh};

/// `rows` has the shape `[batch, this rank's tokens, heads]`, and `rope` covers all ranks' positions. It runs the
/// host's fused kernels, since candle's own ops would keep a score for every pair of tokens.
pub(super) fn attend(
    (mesh, group): (&Mesh, &Group),
    heads: Heads,
    rope: Option<Arc<ops::Tensor>>,
    rows: &Tensor,
) -> Result<Tensor> {
    let (batch, len, _) = rows.dims3()?;
    if batch * len == 0 {
        candle_core::bail!("the input is empty");
    }
    let no_turn = || {
        let row = (0..heads.width).map(|place| f32::from(place < heads.width / 2));
        let positions = len * group.size();
        ops::Tensor::from(Vec::from_iter(row).repeat(positions))
            .reshape([positions, heads.width])
            .map(Arc::new)
    };
    let sequences = Sequences {
        heads,
        rows: (0..batch).map(|row| row * len..(row + 1) * len).collect(),
        rope: rope.map_or_else(no_turn, Ok).map_err(Error::wrap)?,
    };
    let (mesh, group) = (mesh.clone(), group.clone());
    let compute = Compute::of_host(mesh.host_kernels().map_err(Error::wrap)?);
    let layer = Layer {
        mesh: &mesh,
        group: &group,
        compute: &compute,
        sequences: &sequences,
        window: usize::MAX,
    };
    let (output, mut kept) = layer.forward(to_matrix(rows)?.view())?;
    if let Some(place) = kept.output() {
        *place = compute.kernels.download(output.view()).map_err(Error::wrap)?.into();
    }
    let (kept, input) = (Mutex::new(Some(kept)), rows.detach());
    autograd::function(&[rows], &like(rows, output)?, move |upstream| {
        let kept = kept
            .lock()
            .take()
            .ok_or(Error::msg("context-parallel attention runs backward only once"))?;
        let layer = Layer {
            mesh: &mesh,
            group: &group,
            compute: &compute,
            sequences: &sequences,
            window: usize::MAX,
        };
        let gradient =
            layer.backward(kept, to_matrix(&input)?.view(), to_matrix(upstream)?.view())?;
        Ok(vec![Some(like(&input, gradient)?)])
    })
}

fn to_matrix(rows: &Tensor) -> Result<ops::Tensor> {
    let ((batch, len, width), values) =
        (rows.dims3()?, rows.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?);
    ops::Tensor::from(values).reshape([batch * len, width]).map_err(Error::wrap)
}

/// With the tokens, the type and the device of `rows`.
fn like(rows: &Tensor, matrix: ops::Tensor) -> Result<Tensor> {
    let shape = (rows.dim(0)?, rows.dim(1)?, matrix.shape()[1]);
    Tensor::from_vec(matrix.into_vec().map_err(Error::wrap)?, shape, rows.device())?
        .to_dtype(rows.dtype())
}
