//! The order of rows. It follows from the seed alone, not from the number of ranks.

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The row numbers of one pass over the data after another, without end.
pub(super) struct RowOrder {
    /// `None` keeps the files' order.
    seed: Option<u64>,
    rows: usize,
    passes: u64,
    left: std::vec::IntoIter<usize>,
}

impl RowOrder {
    pub(super) fn new(rows: usize, seed: Option<u64>) -> Self {
        Self { seed, rows, passes: 0, left: Vec::new().into_iter() }
    }

    /// The same order without its first `count` rows.
    pub(super) fn skipping(mut self, count: u64) -> Self {
        self.passes = count / self.rows as u64;
        self.left = self.next_pass().split_off((count % self.rows as u64) as usize).into_iter();
        self
    }

    fn next_pass(&mut self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.rows).collect();
        if let Some(seed) = self.seed {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            // Counted from the top, since fresh weights take their streams from the bottom.
            random.set_stream(!self.passes);
            // Spelled out, since `rand` may change its own shuffle between versions.
            for last in (1..order.len()).rev() {
                order.swap(last, (random.next_u64() % (last as u64 + 1)) as usize);
            }
        }
        self.passes += 1;
        order
    }
}

impl Iterator for RowOrder {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        if self.left.len() == 0 {
            self.left = self.next_pass().into_iter();
        }
        self.left.next()
    }
}

#[cfg(test)]
mod tests {
    use super::RowOrder;

    #[test]
    fn each_pass_takes_every_row_once_in_a_new_order() {
        let order: Vec<_> = RowOrder::new(50, Some(1)).take(100).collect();
        assert_ne!(order[..50], order[50..]);
        for pass in order.chunks(50) {
            assert!((0..50).all(|row| pass.contains(&row)));
        }
        assert!(RowOrder::new(50, Some(1)).skipping(57).take(43).eq(order[57..].iter().copied()));
        assert!(RowOrder::new(3, None).take(7).eq([0, 1, 2, 0, 1, 2, 0]));
    }
}
