//! The host computes in `f32`: narrow inputs are widened first, and narrow outputs are rounded last.

use std::borrow::Cow;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::matmul::Matrix;
use crate::Result;
use crate::compute::{Tensor, View, ViewMut, misfit};
use crate::element::DType;
use crate::kernel::{lanes, vectorized};

/// Copies between matrices of one shape, rounding to the nearest.
pub(super) fn copy(from: View<'_>, mut to: ViewMut<'_>) -> Result<()> {
    to.view().having(to.view().dtype(), from.shape())?;
    if from.is_contiguous() && to.view().is_contiguous() {
        return copy_run(from, to);
    }
    (0..from.shape()[0])
        .try_for_each(|row| copy_run(from.rows(row..row + 1), to.reborrow().rows(row..row + 1)))
}

fn copy_run(from: View<'_>, to: ViewMut<'_>) -> Result<()> {
    match (from.dtype(), to.view().dtype()) {
        (one, other) if one == other => to.bytes()?.copy_from_slice(from.bytes()?),
        (DType::F32, DType::F16) => to.host::<f16>()?.convert_from_f32_slice(from.host()?),
        (DType::F16, DType::F32) => from.host::<f16>()?.convert_to_f32_slice(to.host()?),
        (DType::F32, DType::BF16) => convert(from.host()?, to.host()?, round),
        (DType::BF16, DType::F32) => {
            let widen = |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16);
            convert(from.host()?, to.host()?, widen);
        }
        (one, other) => return Err(misfit(format!("there is no cast from {one} to {other}"))),
    }
    Ok(())
}

/// To nearest, ties to even. `half` tests for NaN with a branch, which keeps a loop from vectorizing.
#[inline(always)]
fn round(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = if value.is_nan() { bits | 0x40_0000 } else { lanes::round_to_upper_half(bits) };
    bf16::from_bits((rounded >> 16) as u16)
}

fn convert<A: Copy, B>(from: &[A], to: &mut [B], each: impl Fn(A) -> B) {
    vectorized(
        #[inline(always)]
        || lanes::convert(from, to, each),
    );
}

/// An input as `f32`.
pub(super) struct Wide<'a> {
    values: Cow<'a, [f32]>,
    shape: [usize; 2],
    stride: usize,
}

impl<'a> Wide<'a> {
    pub(super) fn of(view: View<'a>) -> Result<Self> {
        let shape = view.shape();
        if view.dtype() == DType::F32 {
            return Ok(Self { values: view.host()?.into(), shape, stride: view.stride() });
        }
        let mut wide = Tensor::zeros(None, DType::F32, shape)?;
        copy(view, wide.view_mut())?;
        Ok(Self { values: wide.into_vec()?.into(), shape, stride: shape[1] })
    }

    pub(super) fn matrix(&self) -> Matrix<'_> {
        Matrix::strided(&self.values, self.shape, self.stride)
    }

    pub(super) fn row(&self, row: usize) -> &[f32] {
        self.matrix().row(row)
    }

    pub(super) fn rows(&self) -> impl Iterator<Item = &[f32]> {
        self.values.chunks(self.stride.max(1)).map(|row| &row[..self.shape[1]])
    }
}

/// An output as `f32`.
pub(super) struct WideMut<'a> {
    pub(super) values: &'a mut [f32],
    pub(super) stride: usize,
    width: usize,
}

impl<'a> WideMut<'a> {
    pub(super) fn rows(self) -> impl Iterator<Item = &'a mut [f32]> {
        self.values.chunks_mut(self.stride.max(1)).map(move |row| &mut row[..self.width])
    }
}

/// Lets `compute` set an output as `f32`. If it `reads`, it finds the present values there.
pub(super) fn store<R>(
    output: ViewMut<'_>,
    reads: bool,
    compute: impl FnOnce(WideMut<'_>) -> R,
) -> Result<R> {
    let view = output.view();
    let width = view.shape()[1];
    if view.dtype() == DType::F32 {
        let stride = view.stride();
        return Ok(compute(WideMut { values: output.host()?, stride, width }));
    }
    let mut wide = Tensor::zeros(None, DType::F32, view.shape())?;
    if reads {
        copy(view, wide.view_mut())?;
    }
    let result = compute(WideMut { values: wide.view_mut().host()?, stride: width, width });
    copy(wide.view(), output).map(|()| result)
}
