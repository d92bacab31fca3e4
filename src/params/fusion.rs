//! Lets several variables share one call.
//!
//! A fused buffer has a row for each rank, in which that rank's shards of the variables lie side by side.
//! A reduction does not depend on its neighbours, so fusing changes no bits.

use std::ops::Range;

use rankwise_actors::offload::{OnDevice, tensor, tensor_mut};
use rankwise_engine::compute::View;

use super::tiered::Memory;
use crate::{DType, Result};

/// Where each of these lengths lies when they are put end to end.
pub(super) fn ranges(lens: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Range<usize>> {
    lens.into_iter().scan(0, |end, len| {
        *end += len;
        Some(*end - len..*end)
    })
}

impl Memory {
    /// Puts buffers of `rows` rows each side by side, as values of `dtype`. Each row must fill whole words.
    pub(super) fn fuse(&self, parts: &[View<'_>], rows: usize, dtype: DType) -> Result<OnDevice> {
        let widths = || parts.iter().map(|part| part.len() / rows);
        let shape = [rows, widths().sum()];
        let mut fused = self.empty(rankwise_engine::compute::words(dtype, shape[0] * shape[1]))?;
        for (part, columns) in parts.iter().zip(ranges(widths())) {
            let place = tensor_mut(&mut fused).view_mut().prefix_as(dtype, shape)?.columns(columns);
            self.kernels().copy(part.reshape(place.view().shape())?, place)?;
        }
        Ok(fused)
    }

    /// Copies some `columns` out of a fused buffer of `rows` rows.
    pub(super) fn unfuse(
        &self,
        fused: &OnDevice,
        rows: usize,
        columns: Range<usize>,
    ) -> Result<OnDevice> {
        let values = tensor(fused).view().reshape([rows, fused.len() / rows])?.columns(columns);
        let mut part = self.empty(values.len())?;
        self.kernels().copy(values, tensor_mut(&mut part).view_mut().reshape(values.shape())?)?;
        Ok(part)
    }
}
