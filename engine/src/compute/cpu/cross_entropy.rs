//! The cross-entropy of logits of which a rank may have only a part of the vocabulary.

use super::Threads;
use super::math::{self, exp};
use crate::Result;
use crate::compute::{NO_ROW, Tensor, View, ViewMut, check_rows};
use crate::kernel::vectorized;

pub(super) fn log_sum_exp(threads: &Threads, logits: View<'_>, targets: &[u32]) -> Result<Tensor> {
    let [rows, width] = logits.shape();
    check_rows(targets, width)?;
    let tasks = logits.flat()?.host::<f32>()?.chunks(width.max(1)).zip(targets);
    let pairs = threads.map(tasks, |(logits, &target)| {
        [math::log_sum_exp(logits), if target == NO_ROW { 0.0 } else { logits[target as usize] }]
    });
    Tensor::from(pairs.into_flattened()).reshape([rows, 2])
}

pub(super) fn join(parts: View<'_>, loss: ViewMut<'_>) -> Result<Tensor> {
    let rows = parts.shape()[1] / 2;
    let pairs = parts.flat()?.host::<f32>()?.as_chunks::<2>().0;
    let mut sum = loss.view().to_f64()?;
    let total_of = |row: usize| {
        let by_part = || pairs[row..].iter().step_by(rows).map(|pair| pair.map(f64::from));
        let peak = by_part().fold(f64::MIN, |peak, [total, _]| peak.max(total));
        let total = peak + by_part().map(|[total, _]| (total - peak).exp()).sum::<f64>().ln();
        sum += total - by_part().map(|[_, logit]| logit).sum::<f64>();
        total as f32
    };
    let totals = Vec::from_iter((0..rows).map(total_of));
    loss.bytes()?.copy_from_slice(&sum.to_ne_bytes());
    Ok(totals.into())
}

/// Turns the logits into their gradient.
pub(super) fn backward(
    threads: &Threads,
    logits: ViewMut<'_>,
    totals: View<'_>,
    targets: &[u32],
    scale: f32,
) -> Result<()> {
    let width = logits.view().shape()[1];
    check_rows(targets, width)?;
    let rows = logits.host::<f32>()?.chunks_mut(width.max(1));
    threads.map(rows.zip(totals.host::<f32>()?).zip(targets), |((row, &total), &target)| {
        vectorized(
            #[inline(always)]
            || {
                for value in row.iter_mut() {
                    *value = exp(*value - total) * scale;
                }
            },
        );
        if target != NO_ROW {
            row[target as usize] -= scale;
        }
    });
    Ok(())
}
