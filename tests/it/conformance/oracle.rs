//! What a reduction should give, worked out on one thread with no code of the library's.

use std::fmt::Debug;

use rankwise::{Element, ReduceOp, bf16, f16};

pub(crate) trait Checked: Element + Debug {
    /// A value from random bits. Floats span many magnitudes, so that the order of a sum shows.
    fn draw(bits: u64) -> Self;
    /// Equal for equal bits, and for any two NaNs.
    fn identity(self) -> u64;
    /// Whether another order of a reduction could explain the difference.
    fn is_near(self, _other: Self) -> bool {
        false
    }
    /// `None` where the operator has no meaning.
    fn reduce(op: ReduceOp, values: &[Self]) -> Option<Self>;
}

/// Pairs neighbours until one value is left; an odd one out waits for the next level.
fn pairwise<A: Copy>(level: &mut [A], combine: impl Fn(A, A) -> A) -> A {
    let mut len = level.len();
    while len > 1 {
        for pair in 0..len / 2 {
            level[pair] = combine(level[2 * pair], level[2 * pair + 1]);
        }
        if len % 2 == 1 {
            level[len / 2] = level[len - 1];
        }
        len = len.div_ceil(2);
    }
    level[0]
}

macro_rules! floats {
    ($($type:ty: $wide:ty, $narrow:expr;)*) => {$(
        impl Checked for $type {
            fn draw(bits: u64) -> Self {
                let fraction = (bits >> 11) as $wide / (1_u64 << 52) as $wide - 1.0;
                $narrow(match bits % 251 {
                    0 => <$wide>::NAN,
                    1 => <$wide>::INFINITY,
                    2 => 0.0,
                    _ => fraction * (1 << (bits % 9)) as $wide / 8.0,
                })
            }

            fn identity(self) -> u64 {
                if self.is_nan() { u64::MAX } else { self.to_bits().into() }
            }

            fn is_near(self, other: Self) -> bool {
                let [own, other] = [self, other].map(<$wide>::from);
                let is_wide = size_of::<Self>() == size_of::<$wide>();
                is_wide && (own - other).abs() <= 16.0 * <$wide>::EPSILON * (32.0 + other.abs())
            }

            fn reduce(op: ReduceOp, values: &[Self]) -> Option<Self> {
                let mut wide: Vec<$wide> = values.iter().map(|&value| value.into()).collect();
                Some($narrow(match op {
                    ReduceOp::Sum => pairwise(&mut wide, |a, b| a + b),
                    ReduceOp::Average => pairwise(&mut wide, |a, b| a + b) / values.len() as $wide,
                    ReduceOp::Product => pairwise(&mut wide, |a, b| a * b),
                    ReduceOp::Min | ReduceOp::Max if wide.iter().any(|x| x.is_nan()) => <$wide>::NAN,
                    ReduceOp::Min => wide.into_iter().reduce(|a, b| if b < a { b } else { a })?,
                    ReduceOp::Max => wide.into_iter().reduce(|a, b| if b > a { b } else { a })?,
                    _ => return None,
                }))
            }
        }
    )*};
}

floats! {
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
    f32: f32, std::convert::identity;
    f64: f64, std::convert::identity;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Checked for $type {
            fn draw(bits: u64) -> Self {
                bits as Self
            }

            fn identity(self) -> u64 {
                self as u64
            }

            fn reduce(op: ReduceOp, values: &[Self]) -> Option<Self> {
                let wide = values.iter().map(|&value| i128::from(value));
                let exact = match op {
                    ReduceOp::Sum => wide.sum(),
                    ReduceOp::Average => wide.sum::<i128>() / values.len() as i128,
                    ReduceOp::Product => wide.reduce(i128::wrapping_mul)?,
                    ReduceOp::Min => wide.min()?,
                    ReduceOp::Max => wide.max()?,
                    ReduceOp::And => wide.reduce(|a, b| a & b)?,
                    ReduceOp::Or => wide.reduce(|a, b| a | b)?,
                    ReduceOp::Xor => wide.reduce(|a, b| a ^ b)?,
                    _ => return None,
                };
                Some(exact as Self)
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);

impl Checked for bool {
    fn draw(bits: u64) -> Self {
        bits % 2 == 1
    }

    fn identity(self) -> u64 {
        self.into()
    }

    fn reduce(op: ReduceOp, values: &[Self]) -> Option<Self> {
        let set = values.iter().filter(|&&value| value).count();
        match op {
            ReduceOp::Sum | ReduceOp::Max | ReduceOp::Or => Some(set > 0),
            ReduceOp::Product | ReduceOp::Min | ReduceOp::And => Some(set == values.len()),
            ReduceOp::Xor => Some(set % 2 == 1),
            _ => None,
        }
    }
}

/// Element `index` of the input of `rank`. Any rank can work out any other's.
pub(crate) fn value<T: Checked>(seed: u64, rank: usize, index: usize) -> T {
    // A loop would not be unrolled in a test build, and would take half of the suite's time.
    let mix = |bits: u64, factor| (bits ^ bits >> 30).wrapping_add(seed).wrapping_mul(factor);
    let bits = mix(seed ^ (rank as u64) << 40 ^ index as u64, 0xbf58_476d_1ce4_e5b9);
    let bits = mix(mix(bits, 0x94d0_49bb_1331_11eb), 0x9e37_79b9_7f4a_7c15);
    T::draw(bits ^ bits >> 31)
}
