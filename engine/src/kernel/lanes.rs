//! The arithmetic of one element: how it widens, combines and rounds.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// A type in which partial results are kept.
pub(super) trait Accumulator: Pod + Default {
    /// The sum of `ranks` values, turned into their average.
    fn divide(self, ranks: usize) -> Self;

    /// Which NaN an operation gives depends on the order of its operands, which the compiler may
    /// swap, so every NaN becomes the same one.
    #[inline(always)]
    fn canonical(self) -> Self {
        self
    }
}

/// An element that is accumulated as `A`.
pub(super) trait Widens<A>: Pod {
    /// Whether it is bf16, the upper half of an `f32`.
    const IS_UPPER_HALF: bool = false;
    const IS_F16: bool = false;

    fn widen(from: &[Self], into: &mut [A]);
    fn narrow(from: &[A], into: &mut [Self]);
}

/// An operator on accumulators.
pub(super) trait Combine<A> {
    const AVERAGES: bool = false;
    fn combine(left: A, right: A) -> A;
}

pub(super) struct Sum;
pub(super) struct Average;
pub(super) struct Product;
pub(super) struct Min;
pub(super) struct Max;
pub(super) struct And;
pub(super) struct Or;
pub(super) struct Xor;

impl<A> Combine<A> for Average
where
    Sum: Combine<A>,
{
    const AVERAGES: bool = true;

    #[inline(always)]
    fn combine(left: A, right: A) -> A {
        Sum::combine(left, right)
    }
}

macro_rules! operators {
    ($type:ty, |$left:ident, $right:ident| $($op:ident => $body:expr),*) => {$(
        impl Combine<$type> for $op {
            #[inline(always)]
            fn combine($left: $type, $right: $type) -> $type {
                $body
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ident),*) => {$(
        impl Accumulator for $type {
            #[inline(always)]
            fn divide(self, ranks: usize) -> Self {
                self / ranks as Self
            }

            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self::NAN } else { self }
            }
        }

        operators! { $type, |a, b|
            Sum => a + b,
            Product => a * b,
            // `min` and `max` would drop a NaN. A tie, such as 0 and -0, goes to the lower rank.
            Min => if (b < a) | b.is_nan() { b } else { a },
            Max => if (b > a) | b.is_nan() { b } else { a }
        }
    )*};
}

macro_rules! integers {
    ($($type:ident),*) => {$(
        impl Accumulator for $type {
            #[inline(always)]
            fn divide(self, ranks: usize) -> Self {
                self / ranks as Self
            }
        }

        operators! { $type, |a, b|
            Sum => a.wrapping_add(b),
            Product => a.wrapping_mul(b),
            Min => a.min(b),
            Max => a.max(b),
            And => a & b,
            Or => a | b,
            Xor => a ^ b
        }
    )*};
}

floats!(f32, f64);
integers!(i8, u8, i16, u16, i32, u32, i64, u64, i128);

#[inline(always)]
pub(crate) fn convert<A: Copy, B>(from: &[A], into: &mut [B], each: impl Fn(A) -> B) {
    for (into, &from) in into.iter_mut().zip(from) {
        *into = each(from);
    }
}

macro_rules! averaged_as {
    ($($type:ident: $wide:ident),*) => {$(
        impl Widens<$wide> for $type {
            #[inline(always)]
            fn widen(from: &[Self], into: &mut [$wide]) {
                convert(from, into, $wide::from);
            }

            // An average lies between its values, so it fits.
            #[inline(always)]
            fn narrow(from: &[$wide], into: &mut [Self]) {
                convert(from, into, |wide| wide as Self);
            }
        }
    )*};
}

averaged_as!(i8: i32, u8: i32, i16: i32, u16: u32, i32: i64, u32: i64, i64: i128, u64: i128);

impl Widens<f32> for f16 {
    const IS_F16: bool = true;

    #[inline(always)]
    fn widen(from: &[Self], into: &mut [f32]) {
        from.convert_to_f32_slice(into);
    }

    #[inline(always)]
    fn narrow(from: &[f32], into: &mut [Self]) {
        into.convert_from_f32_slice(from);
    }
}

// `half` tests each value for NaN with a branch, which keeps its loops from vectorizing.
impl Widens<f32> for bf16 {
    const IS_UPPER_HALF: bool = true;

    #[inline(always)]
    fn widen(from: &[Self], into: &mut [f32]) {
        convert(from, into, |value| f32::from_bits(u32::from(value.to_bits()) << 16));
    }

    #[inline(always)]
    fn narrow(from: &[f32], into: &mut [Self]) {
        convert(from, into, |value| {
            Self::from_bits((round_to_upper_half(value.to_bits()) >> 16) as u16)
        });
    }
}

/// Rounds to nearest, ties to even. NaNs are canonical by now, and that one survives.
#[inline(always)]
pub(crate) fn round_to_upper_half(bits: u32) -> u32 {
    bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
}

/// Marks types that are accumulated as they are.
pub(super) trait Native: Accumulator {}

macro_rules! native {
    ($($type:ident),*) => {$(
        impl Native for $type {}

        impl Widens<$type> for $type {
            #[inline(always)]
            fn widen(from: &[Self], into: &mut [Self]) {
                into.copy_from_slice(from);
            }

            #[inline(always)]
            fn narrow(from: &[Self], into: &mut [Self]) {
                into.copy_from_slice(from);
            }
        }
    )*};
}

native!(f32, f64, i8, u8, i16, u16, i32, u32, i64, u64, i128);
