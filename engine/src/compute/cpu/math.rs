//! Arithmetic on rows, written so that it vectorizes and gives the same bits on any processor.

use half::bf16;

use crate::kernel::vectorized;

const LANES: usize = 16;

/// `e^x` to about one part in ten million. Results below `e^-60` become zero, since products of
/// such numbers are subnormal, and those are very slow on some processors.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 in two parts, the first short enough that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let clamped = x.clamp(-61.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let twos = shifted - ROUNDER;
    let rest = clamped - twos * LN_2_HIGH - twos * LN_2_LOW;
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * power_of_two }
}

/// Folds `combine` over both rows in separate lanes, and then joins the lanes with `join`.
#[inline(always)]
fn fold_lanes<T: Copy>(
    (left, right): (&[f32], &[T]),
    start: f32,
    combine: impl Fn(f32, f32, T) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((left, left_tail), (right, right_tail)) =
        (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], left[lane], right[lane]);
        }
    }
    let tail = left_tail.iter().zip(right_tail).fold(start, |sum, (&a, &b)| combine(sum, a, b));
    lanes.into_iter().fold(tail, join)
}

pub(super) fn dot(left: &[f32], right: &[f32]) -> f32 {
    vectorized(
        #[inline(always)]
        || fold_lanes((left, right), 0.0, |sum, a, b| sum + a * b, |a, b| a + b),
    )
}

/// The product of `left` with each of `rows`.
pub(super) fn dots_with_bf16(left: &[f32], rows: &[bf16], sums: &mut [f32]) {
    let add = |sum, a, b: bf16| sum + a * f32::from_bits(u32::from(b.to_bits()) << 16);
    vectorized(
        #[inline(always)]
        || {
            for (sum, right) in sums.iter_mut().zip(rows.chunks(left.len())) {
                *sum = fold_lanes((left, right), 0.0, add, |a, b| a + b);
            }
        },
    );
}

#[inline(always)]
fn peak(row: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    fold_lanes((row, row), f32::MIN, |peak, a, _| larger(peak, a), larger)
}

/// A long row is summed in blocks of this length, since `f32` would lose digits.
const SUMMED_AT_ONCE: usize = 1024;

/// Turns scores into probabilities, and gives their [`log_sum_exp`].
pub(super) fn softmax(row: &mut [f32]) -> f32 {
    vectorized(
        #[inline(always)]
        || {
            let peak = peak(row);
            let mut total = 0.0;
            for block in row.chunks_mut(SUMMED_AT_ONCE) {
                for score in block.iter_mut() {
                    *score = exp(*score - peak);
                }
                total +=
                    f64::from(fold_lanes((block, block), 0.0, |sum, a, _| sum + a, |a, b| a + b));
            }
            let share = total.recip() as f32;
            for value in row.iter_mut() {
                *value *= share;
            }
            (f64::from(peak) + total.ln()) as f32
        },
    )
}

/// Turns some of a softmax's scores into their probabilities, given the [`log_sum_exp`] of all.
pub(super) fn partial_softmax(row: &mut [f32], log_sum: f32) {
    vectorized(
        #[inline(always)]
        || {
            for score in row.iter_mut() {
                *score = exp(*score - log_sum);
            }
        },
    );
}

/// The logarithm of the sum of the exponentials.
pub(super) fn log_sum_exp(row: &[f32]) -> f32 {
    vectorized(
        #[inline(always)]
        || {
            let peak = peak(row);
            let mut total = 0.0;
            let mut powers = [0.0; SUMMED_AT_ONCE];
            for block in row.chunks(SUMMED_AT_ONCE) {
                let powers = &mut powers[..block.len()];
                for (power, score) in powers.iter_mut().zip(block) {
                    *power = exp(score - peak);
                }
                total +=
                    f64::from(fold_lanes((powers, powers), 0.0, |sum, a, _| sum + a, |a, b| a + b));
            }
            (f64::from(peak) + total.ln()) as f32
        },
    )
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_matches_the_standard_library() {
        for x in (-6000..8800).map(|hundredths| hundredths as f32 / 100.0) {
            let exact = f64::from(x).exp();
            assert!((f64::from(exp(x)) / exact - 1.0).abs() < 2e-7, "{x}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
