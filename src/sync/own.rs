//! One rank's gradient of one variable, while a step adds to it.

use rankwise_engine::gradient::Gradient;

use super::Variable;

/// The gradient of a variable that has no single place in a bucket.
#[derive(Default)]
pub(super) struct Own {
    dense: Option<Vec<f32>>,
    /// As they were given, with repeats.
    rows: Vec<usize>,
    row_values: Vec<f32>,
}

impl Own {
    pub(super) fn dense(&mut self, variable: &Variable) -> &mut [f32] {
        self.dense.get_or_insert_with(|| vec![0.0; variable.size()])
    }

    pub(super) fn add_rows(&mut self, rows: &[usize], values: &[f32]) {
        self.rows.extend_from_slice(rows);
        self.row_values.extend_from_slice(values);
    }

    /// For a sparse variable, a dense gradient gives those of its rows that are not all zero.
    pub(super) fn take(&mut self, variable: &Variable) -> Gradient {
        let dense = self.dense.take().unwrap_or_default();
        if !variable.is_sparse {
            return Gradient { rows: None, values: dense };
        }
        for (row, values) in dense.chunks(variable.width().max(1)).enumerate() {
            if values.iter().any(|&value| value != 0.0) {
                self.add_rows(&[row], values);
            }
        }
        let Self { rows, row_values, .. } = std::mem::take(self);
        Gradient::of_rows(&rows, &row_values)
    }
}
