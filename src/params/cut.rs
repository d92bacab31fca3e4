//! Which values of a variable a piece has.

use std::ops::Range;

use rankwise_engine::gradient::{Gradient, GradientView};

use super::Variable;

/// Some rows of a variable, and of each some columns. Laid end to end, they are a matrix of their own.
#[derive(Debug)]
pub(crate) struct Cut {
    /// Ascending, each with the number of the piece's rows before it.
    rows: Vec<(Range<usize>, usize)>,
    /// Ascending, within a row of the variable.
    columns: Vec<Range<usize>>,
    variable_width: usize,
    pub(crate) height: usize,
    pub(crate) width: usize,
    /// Whether the variable has no other piece.
    pub(super) is_whole: bool,
}

impl Cut {
    /// `slices` are ascending ranges of `axis`.
    pub(super) fn new(
        variable: &Variable,
        axis: usize,
        slices: Vec<Range<usize>>,
        is_whole: bool,
    ) -> Self {
        let (all_rows, variable_width) = (0..variable.rows(), variable.width());
        let (rows, columns) = if axis == 0 || variable.size() == 0 {
            (
                if axis == 0 { slices } else { vec![all_rows] },
                Vec::from_iter(Some(0..variable_width)),
            )
        } else {
            let inner: usize = variable.shape[axis + 1..].iter().product();
            let starts = (0..variable_width).step_by(variable.shape[axis] * inner);
            let columns = starts.flat_map(|start| {
                slices
                    .iter()
                    .map(move |slice| start + slice.start * inner..start + slice.end * inner)
            });
            (vec![all_rows], columns.collect())
        };
        let (mut height, width) = (0, columns.iter().map(Range::len).sum());
        let count = |rows: Range<usize>| {
            height += rows.len();
            (rows.clone(), height - rows.len())
        };
        let rows = rows.into_iter().map(count).collect();
        Self { rows, columns, variable_width, height, width, is_whole }
    }

    pub(crate) fn len(&self) -> usize {
        self.height * self.width
    }

    /// Calls `visit` with each stretch of the variable, and its place in the piece.
    fn each_run(&self, mut visit: impl FnMut(Range<usize>, Range<usize>)) {
        let (stride, mut done) = (self.variable_width, 0);
        let mut run = |start: usize, len: usize| {
            visit(start..start + len, done..done + len);
            done += len;
        };
        for (rows, _) in &self.rows {
            if self.width == stride {
                run(rows.start * stride, rows.len() * stride);
                continue;
            }
            for row in rows.clone() {
                self.columns.iter().for_each(|part| run(row * stride + part.start, part.len()));
            }
        }
    }

    pub(super) fn gather(&self, variable: &[f32], piece: &mut [f32]) {
        self.each_run(|there, here| piece[here].copy_from_slice(&variable[there]));
    }

    pub(super) fn gathered(&self, variable: &[f32]) -> Vec<f32> {
        let mut piece = Vec::with_capacity(self.len());
        self.each_run(|there, _| piece.extend_from_slice(&variable[there]));
        piece
    }

    pub(super) fn scatter(&self, piece: &[f32], variable: &mut [f32]) {
        self.each_run(|there, here| variable[there].copy_from_slice(&piece[here]));
    }

    /// Scatters `piece` into a variable of `size` that may still be empty, with no copy if it is all of it.
    pub(super) fn place(&self, piece: Vec<f32>, variable: &mut Vec<f32>, size: usize) {
        if self.is_whole {
            *variable = piece;
        } else {
            variable.resize(size, 0.0);
            self.scatter(&piece, variable);
        }
    }

    /// The piece's number for a row of the variable, if it has that row.
    pub(super) fn own_row(&self, row: usize) -> Option<usize> {
        let (rows, before) =
            self.rows.get(self.rows.partition_point(|(rows, _)| rows.end <= row))?;
        Some(before + row.checked_sub(rows.start)?)
    }

    /// The variable's number for a row of the piece.
    pub(super) fn variable_row(&self, row: usize) -> usize {
        let (rows, before) =
            &self.rows[self.rows.partition_point(|&(_, before)| before <= row) - 1];
        rows.start + row - before
    }

    /// Copies a row of the piece into the variable's row.
    pub(super) fn scatter_row(&self, mut piece_row: &[f32], variable_row: &mut [f32]) {
        for columns in &self.columns {
            let part;
            (part, piece_row) = piece_row.split_at(columns.len());
            variable_row[columns.clone()].copy_from_slice(part);
        }
    }

    /// The piece's share of the variable's gradient.
    pub(super) fn share(&self, GradientView { rows, values }: GradientView<'_>) -> Gradient {
        let Some(rows) = rows else {
            return Gradient { rows: None, values: self.gathered(values) };
        };
        let (mut own_rows, mut own_values) = (Vec::new(), Vec::new());
        for (index, own_row) in
            (0..).zip(rows).filter_map(|(i, &row)| Some((i, self.own_row(row)?)))
        {
            let row = &values[index * self.variable_width..];
            self.columns.iter().for_each(|part| own_values.extend_from_slice(&row[part.clone()]));
            own_rows.push(own_row);
        }
        Gradient { rows: Some(own_rows), values: own_values }
    }
}
