//! Matrix products on strided views, so that gradients go straight into their buckets.

use std::ops::Range;

use gemm::Parallelism;

use super::Threads;
use crate::Result;
use crate::compute::misfit;

/// A matrix within a slice.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Matrix<'a> {
    /// Rows of `width` values, one after another.
    pub(super) fn new(values: &'a [f32], width: usize) -> Self {
        Self { values, shape: [values.len() / width.max(1), width], strides: [width, 1] }
    }

    /// Rows that start `stride` values apart.
    pub(super) fn strided(values: &'a [f32], shape: [usize; 2], stride: usize) -> Self {
        Self { values, shape, strides: [stride, 1] }
    }

    pub(super) fn transposed(self) -> Self {
        let ([rows, columns], [down, across]) = (self.shape, self.strides);
        Self { values: self.values, shape: [columns, rows], strides: [across, down] }
    }

    pub(super) fn rows(self, rows: Range<usize>) -> Self {
        let values = self.values.get(rows.start * self.strides[0]..).unwrap_or_default();
        Self { values, shape: [rows.len(), self.shape[1]], strides: self.strides }
    }

    pub(super) fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    /// One row of a matrix that is not transposed.
    pub(super) fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.strides[0]..][..self.shape[1]]
    }
}

/// Whether a matrix of this shape and these strides lies within `len` values.
pub(super) fn fits(len: usize, [rows, columns]: [usize; 2], [down, across]: [usize; 2]) -> bool {
    let last = || (rows - 1).checked_mul(down)?.checked_add((columns - 1).checked_mul(across)?);
    rows == 0 || columns == 0 || last().is_some_and(|last| last < len)
}

/// Where a product goes: rows that start `stride` apart in `values`.
pub(super) struct Product<'a> {
    pub(super) values: &'a mut [f32],
    pub(super) stride: usize,
    /// Whether the product is added to what is there.
    pub(super) adds: bool,
}

impl Product<'_> {
    /// Stores `scale * left * right`.
    pub(super) fn store(
        self,
        threads: &Threads,
        scale: f32,
        left: Matrix<'_>,
        right: Matrix<'_>,
    ) -> Result<()> {
        let ([rows, depth], [right_depth, columns]) = (left.shape, right.shape);
        let Self { values, stride, adds } = self;
        let is_sound = depth == right_depth
            && columns <= stride
            && fits(values.len(), [rows, columns], [stride, 1])
            && [left, right].iter().all(|m| fits(m.values.len(), m.shape, m.strides));
        if !is_sound {
            return Err(misfit(format!(
                "cannot multiply {:?} by {:?} here",
                left.shape, right.shape
            )));
        }
        let [left_down, left_across] = left.strides.map(|stride| stride as isize);
        let [right_down, right_across] = right.strides.map(|stride| stride as isize);
        threads.install(|threads| {
            let parallelism =
                if threads > 1 { Parallelism::Rayon(threads) } else { Parallelism::None };
            // SAFETY: all three matrices lie within their slices, and the rows of the product
            // overlap neither each other nor, being borrowed exclusively, the factors.
            #[rustfmt::skip]
            unsafe {
                gemm::gemm(
                    rows, columns, depth,
                    values.as_mut_ptr(), 1, stride as isize, adds,
                    left.values.as_ptr(), left_across, left_down,
                    right.values.as_ptr(), right_across, right_down,
                    1.0, scale, false, false, false, parallelism,
                );
            };
        });
        Ok(())
    }
}
