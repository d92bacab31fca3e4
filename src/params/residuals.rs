//! What error feedback still owes, by variable, as a checkpoint keeps it.

use std::ops::Range;

use super::Reducer;
use super::buckets::Bucket;
use crate::Result;

/// One rank's error-feedback residuals for one variable: what compressing gradients to `f16` has lost, which is added
/// back in the next step. Both vectors have the variable's length, and are on the scale of the sum over ranks, not the
/// mean.
#[derive(Clone, Debug, PartialEq)]
pub struct Residuals {
    /// The rounding error of this rank's own gradients.
    pub own: Vec<f32>,
    /// The rounding error of the sums that this rank computes for its part of the all-reduce. It is zero for elements
    /// that another rank sums.
    pub summed: Vec<f32>,
}

/// The elements of a bucket whose sums this rank makes.
fn own_slice(bucket: &Bucket, summed: &[f32]) -> Range<usize> {
    let start = bucket.reduction.group.rank() * summed.len();
    start..start + summed.len()
}

impl Reducer {
    pub(crate) fn has_residuals(&self, variable: usize) -> bool {
        let mut places =
            self.plan.spans[variable].clone().filter_map(|it| self.buckets.places[it].clone());
        places.any(|(bucket, _)| self.buckets.all[bucket].reduction.has_feedback())
    }

    pub(crate) fn residuals(&self, variable: usize) -> Option<Residuals> {
        let (zeros, mut found) = (|| vec![0.0; self.plan.variables[variable].size()], None);
        self.plan.variables.get(variable)?;
        for (number, piece) in self.plan.pieces_of(variable) {
            let Some((bucket, range)) = self.buckets.places[number].clone() else { continue };
            let bucket = &self.buckets.all[bucket];
            if !bucket.reduction.has_feedback() {
                continue;
            }
            let [own, summed] = &bucket.compression.as_ref()?.residuals;
            let found = found.get_or_insert_with(|| Residuals { own: zeros(), summed: zeros() });
            piece.cut.scatter(&own[range.clone()], &mut found.own);
            let slice = own_slice(bucket, summed);
            let at = |index| if slice.contains(&index) { summed[index - slice.start] } else { 0.0 };
            piece.cut.scatter(&Vec::from_iter(range.map(at)), &mut found.summed);
        }
        found
    }

    pub(crate) fn set_residuals(&mut self, variable: usize, residuals: &Residuals) -> Result<()> {
        let found = self.variable(variable, "residuals")?;
        let problem =
            if [&residuals.own, &residuals.summed].iter().any(|it| it.len() != found.size()) {
                format!("{:?} has {} values", found.name, found.size())
            } else if !residuals.own.iter().chain(&residuals.summed).all(|value| value.is_finite())
            {
                format!("those of {:?} are not finite", found.name)
            } else if self.is_begun() {
                "a step has begun".to_owned()
            } else if self.residuals(variable).is_none() {
                format!("{:?} has no error feedback", found.name)
            } else {
                self.store_residuals(variable, residuals);
                return Ok(());
            };
        Err(self.refuse("residuals", problem))
    }

    fn store_residuals(&mut self, variable: usize, residuals: &Residuals) {
        for (number, piece) in self.plan.pieces_of(variable) {
            let Some((bucket, range)) = self.buckets.places[number].clone() else { continue };
            let bucket = &mut self.buckets.all[bucket];
            let Some(mut compression) =
                bucket.compression.take_if(|_| bucket.reduction.has_feedback())
            else {
                continue;
            };
            let [own, summed] = &mut compression.residuals;
            piece.cut.gather(&residuals.own, &mut own[range.clone()]);
            let slice = own_slice(bucket, summed);
            for (index, value) in range.zip(piece.cut.gathered(&residuals.summed)) {
                match slice.contains(&index) {
                    true => summed[index - slice.start] = value,
                    false => own[index] += value,
                }
            }
            bucket.compression = Some(compression);
        }
    }
}
