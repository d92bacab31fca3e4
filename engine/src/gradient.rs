//! Dense and sparse gradients, and their sum over ranks.

use std::collections::BTreeMap;

use crate::kernel::vectorized;

/// The gradient of a matrix, or of some of its rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gradient {
    /// The rows that have values, ascending. With `None`, all have.
    pub rows: Option<Vec<usize>>,
    /// Row after row.
    pub values: Vec<f32>,
}

/// A borrowed [`Gradient`].
#[derive(Clone, Copy, Debug)]
pub struct GradientView<'a> {
    /// See [`Gradient::rows`].
    pub rows: Option<&'a [usize]>,
    /// See [`Gradient::values`].
    pub values: &'a [f32],
}

impl Gradient {
    /// A sparse gradient from rows in any order. Those that repeat are added in the order given.
    pub fn of_rows(rows: &[usize], values: &[f32]) -> Self {
        let width = values.len().checked_div(rows.len()).unwrap_or(0);
        let mut order = Vec::from_iter(0..rows.len());
        order.sort_by_key(|&index| rows[index]);
        let (mut distinct, mut sums) = (Vec::new(), Vec::with_capacity(values.len()));
        for index in order {
            let row = &values[index * width..][..width];
            if distinct.last() == Some(&rows[index]) {
                let start = sums.len() - width;
                add(&mut sums[start..], row);
            } else {
                distinct.push(rows[index]);
                sums.extend_from_slice(row);
            }
        }
        Self { rows: Some(distinct), values: sums }
    }

    /// Borrows it.
    pub fn view(&self) -> GradientView<'_> {
        GradientView { rows: self.rows.as_deref(), values: &self.values }
    }

    /// Both must be dense, or both sparse.
    fn plus(mut self, other: Self) -> Self {
        let Some((rows, others)) = self.rows.as_mut().zip(other.rows) else {
            add(&mut self.values, &other.values);
            return self;
        };
        rows.extend(others);
        self.values.extend(other.values);
        Self::of_rows(rows, &self.values)
    }
}

/// Adds `values` to `sums`, element by element.
pub fn add(sums: &mut [f32], values: &[f32]) {
    vectorized(
        #[inline(always)]
        || sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value),
    );
}

/// Sums the ranks' gradients in the pairwise tree of an all-reduce, whatever order they come in.
/// Two halves are added as soon as both are there, so that few are held at once.
#[derive(Debug, Default)]
pub struct TreeSum {
    /// By level, and by place within the level.
    partial: BTreeMap<(u32, usize), Gradient>,
}

impl TreeSum {
    /// Each rank may give one gradient.
    pub fn insert(&mut self, rank: usize, gradient: Gradient) {
        self.climb((0, rank), gradient);
    }

    fn climb(&mut self, (mut level, mut place): (u32, usize), mut sum: Gradient) {
        while let Some(sibling) = self.partial.remove(&(level, place ^ 1)) {
            (level, place, sum) = (level + 1, place / 2, sum.plus(sibling));
        }
        self.partial.insert((level, place), sum);
    }

    /// The sum, in which ranks that gave nothing count as zeros. It is empty afterwards.
    pub fn take(&mut self) -> Option<Gradient> {
        loop {
            let ((level, place), lowest) = self.partial.pop_first()?;
            if self.partial.is_empty() {
                return Some(lowest);
            }
            self.climb((level + 1, place / 2), lowest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Gradient, TreeSum};

    fn by_halves(values: &[f32]) -> f32 {
        if let [only] = values {
            return *only;
        }
        let (low, high) = values.split_at(values.len().next_power_of_two() / 2);
        by_halves(low) + by_halves(high)
    }

    #[test]
    fn the_sum_has_the_same_bits_in_any_order_of_arrival() {
        for (ranks, stride) in (1..=22).flat_map(|ranks| [1, 23, 29, 31].map(|s| (ranks, s))) {
            let value = |rank: usize| if rank % 5 == 3 { 0.0 } else { (rank as f32 + 0.3).tan() };
            let mut sum = TreeSum::default();
            for rank in (0..ranks).map(|turn| turn * stride % ranks).filter(|rank| rank % 5 != 3) {
                sum.insert(rank, Gradient { rows: None, values: vec![value(rank)] });
            }
            let expected = by_halves(&Vec::from_iter((0..ranks).map(value)));
            assert_eq!(sum.take().unwrap().values, [expected]);
            assert_eq!(sum.take(), None);
        }
    }
}
