//! One rank's gradient of one variable, while a step adds to it.

use rankwise_engine::compute::{Kernels, Tensor, ViewMut};
use rankwise_engine::gradient::Gradient;

use super::Variable;
use crate::{DType, Result};

/// The gradient of a variable that has no single place in a bucket.
#[derive(Default)]
pub(super) struct Own {
    dense: Option<Tensor>,
    /// As they were given, with repeats.
    rows: Vec<usize>,
    row_values: Vec<f32>,
}

impl Own {
    pub(super) fn dense(
        &mut self,
        kernels: &dyn Kernels,
        variable: &Variable,
    ) -> Result<ViewMut<'_>> {
        let dense =
            self.dense.take().map_or_else(|| kernels.zeros(DType::F32, variable.matrix()), Ok)?;
        Ok(self.dense.insert(dense).view_mut())
    }

    pub(super) fn add_rows(&mut self, rows: &[usize], values: &[f32]) {
        self.rows.extend_from_slice(rows);
        self.row_values.extend_from_slice(values);
    }

    /// Moves it to the host. For a sparse variable, a dense gradient gives those of its rows that are not all zero.
    pub(super) fn take(&mut self, kernels: &dyn Kernels, variable: &Variable) -> Result<Gradient> {
        let dense =
            self.dense.take().map_or(Ok(Vec::new()), |it| kernels.to_host(it)?.into_vec())?;
        if !variable.is_sparse {
            return Ok(Gradient { rows: None, values: dense });
        }
        for (row, values) in dense.chunks(variable.width().max(1)).enumerate() {
            if values.iter().any(|&value| value != 0.0) {
                self.add_rows(&[row], values);
            }
        }
        let Self { rows, row_values, .. } = std::mem::take(self);
        Ok(Gradient::of_rows(&rows, &row_values))
    }
}
