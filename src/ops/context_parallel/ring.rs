//! Ring Attention (Liu et al. 2023): keys and values pass from rank to rank, and the partial softmaxes are merged.
//!
//! The backward pass takes the blocks in the reverse order. It starts with one that it has kept and ends with
//! its own, so that every transfer runs beside a block's products.

use std::sync::Arc;

use rankwise_engine::compute::{Attended, Attention, KeyBlock};

use super::Layer;
use crate::DType;
use crate::ops::exchange::{Transfer, Values};
use crate::ops::{Result, Tensor, View};

pub(crate) struct Ring {
    pub(super) output: Arc<Tensor>,
    log_sums: Tensor,
    /// The keys and values that came last, which are the next rank's.
    last: Tensor,
}

impl Layer<'_> {
    /// Begins to send `values` to the rank that is `distance` places on, and to receive their like.
    fn shift(self, values: Tensor, distance: usize) -> crate::Result<Transfer<'static>> {
        let (rank, size, shape) = (self.group.rank(), self.group.size(), values.shape());
        let only =
            |peer| (0..size).map(|it| if it == peer % size { values.len() } else { 0 }).collect();
        let counts = [only(rank + distance), only(rank + size - distance)];
        self.all_to_all(values, counts, shape)
    }

    /// The rows of the rotary table for the positions of `rank`.
    fn rope_of(self, rank: usize) -> crate::Result<Tensor> {
        let (size, width, longest) =
            (self.group.size(), self.sequences.heads.width, self.sequences.longest());
        let by_rank =
            self.sequences.rope.view().rows(0..longest * size).reshape([longest, size * width])?;
        self.compute.kernels.cast(by_rank.columns(rank * width..(rank + 1) * width), DType::F32)
    }

    /// Calls `attend` for the keys of the rank `owner`, unless the window hides all of them.
    fn with_block<T>(
        self,
        (owner, key_values): (usize, View<'_>),
        query_rope: &Tensor,
        attend: impl FnOnce(Attention<'_>, KeyBlock<'_>) -> crate::Result<T>,
    ) -> crate::Result<Option<T>> {
        let (rank, is_later) = (self.group.rank(), owner > self.group.rank());
        // Row i of the queries is `size * (i - j) + rank - owner` positions after row j of the keys.
        let window =
            self.window.saturating_add(owner).saturating_sub(rank).div_ceil(self.group.size());
        if window <= usize::from(is_later) {
            return Ok(None);
        }
        let attention = Attention { rope: query_rope.view(), ..self.sequences.attention(window) };
        attend(attention, KeyBlock { key_values, rope: self.rope_of(owner)?.view(), is_later })
            .map(Some)
    }
}

impl Ring {
    pub(super) fn forward(layer: Layer<'_>, input: View<'_>) -> Result<(Tensor, Self)> {
        let (kernels, heads) = (&*layer.compute.kernels, layer.sequences.heads);
        let (rank, size, tokens) = (layer.group.rank(), layer.group.size(), input.shape()[0]);
        let mut output = kernels.zeros(DType::F32, [tokens, heads.output_width()])?;
        let mut log_sums = kernels.empty(DType::F32, [tokens, heads.queries])?;
        kernels.fill(log_sums.view_mut(), f32::MIN)?;
        let rope = layer.rope_of(rank)?;
        let mut held = Values::Borrowed(input.columns(heads.output_width()..usize::MAX));
        for step in 0..size {
            let next = (step + 1 < size)
                .then(|| layer.shift(kernels.cast(held.view(), input.dtype())?, 1));
            let next = next.transpose()?;
            layer.with_block(
                ((rank + size - step) % size, held.view()),
                &rope,
                |attention, block| {
                    kernels.attend_to_block(
                        attention,
                        input,
                        block,
                        output.view_mut(),
                        log_sums.view_mut(),
                    )
                },
            )?;
            if let Some(next) = next {
                held = next.wait()?;
            }
        }
        let kept = Self { output: Arc::default(), log_sums, last: held.into_tensor(kernels)? };
        Ok((kernels.to_dtype(output, input.dtype())?, kept))
    }

    pub(super) fn backward(
        self,
        layer: Layer<'_>,
        input: View<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor> {
        let (kernels, edge) = (&*layer.compute.kernels, layer.sequences.heads.output_width());
        let (rank, size) = (layer.group.rank(), layer.group.size());
        let result = Attended { output: self.output.view(), log_sums: self.log_sums.view() };
        let (rope, mut gradient) =
            (layer.rope_of(rank)?, kernels.zeros(DType::F32, input.shape())?);
        let (own, mut held) = (input.columns(edge..usize::MAX), Values::Owned(self.last));
        // What the ranks before this one have added up for the block that it now has.
        let mut earlier: Option<Transfer<'_>> = None;
        for step in 1..=size {
            let next = (step + 1 < size)
                .then(|| layer.shift(kernels.cast(held.view(), own.dtype())?, size - 1));
            let next = next.transpose()?;
            let terms = layer.with_block(
                ((rank + step) % size, held.view()),
                &rope,
                |attention, block| {
                    kernels.attend_to_block_backward(attention, input, block, result, upstream)
                },
            )?;
            let mut of_block = match earlier.take() {
                Some(sum) => sum.wait()?.into_tensor(kernels)?,
                None => kernels.zeros(DType::F32, own.shape())?,
            };
            if let Some(terms) = terms {
                kernels.add(terms.view().columns(0..edge), gradient.view_mut().columns(0..edge))?;
                kernels.add(terms.view().columns(edge..usize::MAX), of_block.view_mut())?;
            }
            if step < size {
                earlier = Some(layer.shift(of_block, size - 1)?);
            } else {
                kernels.copy(of_block.view(), gradient.view_mut().columns(edge..usize::MAX))?;
            }
            held = next.map_or(Ok(Values::Borrowed(own)), Transfer::wait)?;
        }
        Ok(kernels.to_dtype(gradient, own.dtype())?)
    }
}
