//! A sum of squares with no rounding, so that it does not depend on how the values are divided or ordered.

/// The digits of an [`ExactSquares`]. `kernels/sums.cu` has as many.
pub const DIGITS: usize = 18;
/// The square of the smallest `f32`, as a power of two. It is what the first digit counts.
const UNIT: i32 = -298;
/// So many squared significands fit in a `u64`.
const CHUNK: usize = 1 << 16;

/// A whole number of those units in base 2³², lowest digit first. The last digit saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExactSquares(pub [u32; DIGITS]);

impl ExactSquares {
    /// The sum of the squares of `values`.
    pub fn of(values: &[f32]) -> Self {
        values.chunks(CHUNK).map(Self::of_chunk).sum()
    }

    fn of_chunk(values: &[f32]) -> Self {
        // Neighbours often have the same exponent, and one table would make each wait for the last.
        let mut tables = [[0_u64; 256]; 4];
        let mut add = |values: &[f32]| {
            for (table, value) in tables.iter_mut().zip(values) {
                let exponent = (value.to_bits() >> 23) as u8;
                let significand = value.to_bits() & 0x7f_ffff | u32::from(exponent > 0) << 23;
                table[usize::from(exponent)] += u64::from(significand).pow(2);
            }
        };
        let (fours, rest) = values.as_chunks::<4>();
        fours.iter().for_each(|four| add(four));
        add(rest);
        let mut digits = [0; DIGITS];
        for exponent in 0..256 {
            let shift = 2 * (exponent.max(1) - 1);
            let sum = tables.iter().map(|table| table[exponent]).sum::<u64>();
            let shifted = u128::from(sum) << (shift % 32);
            for place in 0..3 {
                digits[shift / 32 + place] += u64::from((shifted >> (32 * place)) as u32);
            }
        }
        Self::carried(digits)
    }

    /// The number that digits of up to 63 bits stand for, such as the sums of several numbers' digits.
    pub fn carried(digits: [u64; DIGITS]) -> Self {
        let (mut carry, mut own) = (0, [0; DIGITS]);
        for (own, digit) in own.iter_mut().zip(digits) {
            (*own, carry) = ((digit + carry) as u32, (digit + carry) >> 32);
        }
        if carry > 0 {
            own[DIGITS - 1] = u32::MAX;
        }
        Self(own)
    }

    /// It is infinite if a value was not finite, or if its root would not fit an `f32`.
    pub fn to_f64(self) -> f64 {
        let worth = |(place, digit)| f64::from(digit) * power_of_two(32 * place + UNIT);
        let sum: f64 = (0..).zip(self.0).map(worth).sum();
        if sum < power_of_two(256) { sum } else { f64::INFINITY }
    }
}

/// `powi` does not promise to be exact.
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl std::iter::Sum for ExactSquares {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), |sum, term| {
            Self::carried(std::array::from_fn(|it| u64::from(sum.0[it]) + u64::from(term.0[it])))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{CHUNK, ExactSquares};
    use crate::mix::mix;

    #[test]
    fn one_square_is_exact_at_every_exponent() {
        for bits in (0..255 << 23).step_by(1_000_003).chain([1, f32::MAX.to_bits()]) {
            let value = -f32::from_bits(bits);
            assert_eq!(ExactSquares::of(&[value]).to_f64(), f64::from(value) * f64::from(value));
        }
        for value in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN] {
            assert_eq!(ExactSquares::of(&[1.0, value]).to_f64(), f64::INFINITY);
        }
    }

    #[test]
    fn whole_numbers_give_the_sum_of_integers_however_they_are_divided() {
        let wholes = (0..3 * CHUNK as u64).map(|it| (mix(1, it) >> 40) << (it % 20));
        let wholes = Vec::from_iter(wholes.chain(std::iter::repeat_n((1 << 24) - 1, 2 * CHUNK)));
        let expected: u128 = wholes.iter().map(|&it| u128::from(it).pow(2)).sum();
        let values = Vec::from_iter(wholes.iter().map(|&it| it as f32));
        let sum = ExactSquares::of(&values);
        // The digit for 2⁰ begins at bit 298.
        let bit = |place: usize| u128::from(sum.0[(298 + place) / 32] >> ((298 + place) % 32) & 1);
        assert_eq!((0..128).map(|place| bit(place) << place).sum::<u128>(), expected);
        for len in [1001, CHUNK + 1] {
            assert_eq!(values.rchunks(len).map(ExactSquares::of).sum::<ExactSquares>(), sum);
        }
    }
}
