//! Reads a step's gradients once they are reduced.

use std::borrow::Cow;

use rankwise_engine::compute::{Kernels, View};

use super::buckets::Bucket;
use super::tiered::{Opening, Tiered};
use super::{Compute, Reducer};
use crate::Result;

impl Reducer {
    /// Whether the ranks have reduced a gradient for the variable.
    pub(crate) fn has_result(&self, variable: usize) -> bool {
        self.is_finished
            && self.states.get(variable).is_some_and(|it| it.is_used)
            && self.plan.is_reduced(variable)
    }

    /// This rank's part of a dense piece's result, if that is on the device.
    fn dense_result(&self, piece: usize) -> Option<View<'_>> {
        let (bucket, range) = self.buckets.places[piece].clone()?;
        let result = self.buckets.all[bucket].gradient().view()?;
        Some(if self.buckets.is_zero { result } else { result.columns(range) })
    }

    /// A variable's result where it was reduced, if it lies in one place on the device.
    pub(crate) fn result_in_place(&self, variable: usize) -> Option<View<'_>> {
        self.dense_result(self.home(variable)?)
    }

    /// Under ZeRO, where this rank's shard of a variable's result is.
    pub(super) fn shard(&self, variable: usize) -> Option<&Tiered> {
        let (bucket, _) = self.buckets.places[self.home(variable)?].as_ref()?;
        self.buckets.is_zero.then(|| self.buckets.all[*bucket].gradient())
    }

    /// Under ZeRO, takes this rank's shard of a variable's result, so that its room is free after the update.
    pub(super) fn take_shard(&mut self, variable: usize, on_host: bool) -> Result<Option<Opening>> {
        let place = self.home(variable).and_then(|piece| self.buckets.places[piece].clone());
        let Some((bucket, _)) = place.filter(|_| self.buckets.is_zero) else { return Ok(None) };
        self.buckets.all[bucket].gradient_mut().take(&self.buckets.memory, on_host).map(Some)
    }

    /// The number and the bucket of each piece that has a result, of the variables that are `counted`.
    pub(super) fn counted_results(
        &self,
        counted: impl Fn(usize) -> bool,
    ) -> impl Iterator<Item = (usize, &Bucket)> {
        self.plan.pieces.iter().enumerate().filter_map(move |(number, piece)| {
            let (bucket, _) = self.buckets.places[number].as_ref()?;
            let is_counted = self.has_result(piece.variable) && counted(piece.variable);
            is_counted.then(|| (number, &self.buckets.all[*bucket]))
        })
    }

    /// The sum of the squares of this rank's results, for the variables that are `counted`.
    pub(super) fn squares(&self, counted: impl Fn(usize) -> bool) -> Result<f64> {
        let (mut on_device, mut on_host, mut offloaded) = (Vec::new(), Vec::new(), Vec::new());
        for (number, bucket) in self.counted_results(counted) {
            match (bucket.reduction.row_width, &bucket.result) {
                (Some(_), _) => on_host.push(bucket.rows.values[..].into()),
                (None, Tiered::Away(_)) => offloaded.extend(&bucket.squares),
                (None, Tiered::Device(..)) => on_device.extend(self.dense_result(number)),
            }
        }
        let Compute { kernels, host, .. } = &self.buckets.memory.compute;
        let (on_device, on_host) =
            (kernels.sum_of_squares(&on_device)?, host.sum_of_squares(&on_host)?);
        offloaded.push(&on_device);
        Ok(kernels.total(&offloaded)? + host.total(&[&on_host])?)
    }

    /// A variable's whole result on the host, if any rank had a gradient.
    pub(crate) fn get(&self, variable: usize) -> Option<&[f32]> {
        if !self.has_result(variable) {
            return None;
        }
        let assemble = || self.assemble(variable, None).ok();
        let in_place = self.result_in_place(variable).and_then(|result| result.host().ok());
        in_place.or_else(|| self.states[variable].assembled.get_or_init(assemble).as_deref())
    }

    /// The rows that any rank touched, ascending, and their results. Of a dense variable those are all.
    pub(crate) fn get_rows(&self, variable: usize) -> Option<(Vec<usize>, Vec<f32>)> {
        let rows = self.has_result(variable).then(|| self.touched_rows(variable))?;
        let rows = rows.unwrap_or_else(|| (0..self.plan.variables[variable].rows()).collect());
        self.assemble(variable, Some(&rows)).ok().map(|values| (rows, values))
    }

    /// Of a sparse variable, the rows that have a result, ascending.
    pub(super) fn touched_rows(&self, variable: usize) -> Option<Vec<usize>> {
        let mut touched = self.plan.variables[variable].is_sparse.then(Vec::new)?;
        for (number, piece) in self.plan.pieces_of(variable) {
            let Some((bucket, _)) = &self.buckets.places[number] else { continue };
            let rows = self.buckets.all[*bucket].rows.rows.iter().flatten();
            touched.extend(rows.map(|&row| piece.cut.variable_row(row)));
        }
        touched.sort_unstable();
        touched.dedup();
        Some(touched)
    }

    /// These ascending `rows` of a variable's result on the host, or else all. What servers hold is zero.
    pub(super) fn assemble(&self, variable: usize, rows: Option<&[usize]>) -> Result<Vec<f32>> {
        let [height, width] = self.plan.variables[variable].matrix();
        let mut matrix = vec![0.0; rows.map_or(height, <[_]>::len) * width];
        for (number, piece) in self.plan.pieces_of(variable) {
            let Some((bucket, _)) = &self.buckets.places[number] else { continue };
            let sparse = &self.buckets.all[*bucket].rows;
            let values = match self.dense_result(number) {
                Some(dense) if dense.is_on_gpu() => {
                    Cow::Owned(self.buckets.memory.compute.to_vec(dense)?)
                }
                Some(dense) => Cow::Borrowed(dense.host()?),
                None => Cow::Borrowed(&sparse.values[..]),
            };
            for (index, values) in values.chunks(piece.cut.width.max(1)).enumerate() {
                let row =
                    piece.cut.variable_row(sparse.rows.as_ref().map_or(index, |rows| rows[index]));
                let place = rows.map_or(row, |rows| rows.partition_point(|&it| it < row));
                piece.cut.scatter_row(values, &mut matrix[place * width..]);
            }
        }
        Ok(matrix)
    }
}
