//! Gradients packed as `f16`, with error feedback.
//!
//! Each block of values is followed by the power of two that it was divided by. That is 0 unless a
//! value is too large for `f16`, so a finite gradient stays finite and keeps its size.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::vectorized;

/// The values that share an exponent.
const BLOCK: usize = 1024;
/// The most that a block needs: it brings `f32::MAX` below 2^15.
const LARGEST_SHIFT: u32 = 113;

/// Stands for "no gradient". It changes no sum, and error feedback keeps its residual for later.
pub const ABSENT: f32 = -0.0;

/// The length of `len` values when they are packed.
pub fn packed_len(len: usize) -> usize {
    len + len.div_ceil(BLOCK)
}

/// Packs `values`. With `residuals`, it adds those first, and leaves in them what rounding lost.
pub fn pack(values: &[f32], residuals: Option<&mut [f32]>, packed: &mut [f16]) {
    let mut residuals = residuals.map(|residuals| residuals.chunks_mut(BLOCK));
    let mut buffers = [[0.0; BLOCK]; 2];
    for (values, packed) in values.chunks(BLOCK).zip(packed.chunks_mut(BLOCK + 1)) {
        let [meant, sent] = buffers.each_mut().map(|buffer| &mut buffer[..values.len()]);
        let Some(residuals) = residuals.as_mut().and_then(Iterator::next) else {
            pack_block(values, sent, packed);
            continue;
        };
        let is_absent = |value: f32| value.to_bits() == ABSENT.to_bits();
        vectorized(
            #[inline(always)]
            || {
                for ((meant, &value), &residual) in meant.iter_mut().zip(values).zip(&*residuals) {
                    *meant = if is_absent(value) { value } else { add(value, residual) };
                }
            },
        );
        pack_block(meant, sent, packed);
        unpack(packed, sent);
        vectorized(
            #[inline(always)]
            || {
                for ((residual, &value), (meant, sent)) in
                    residuals.iter_mut().zip(values).zip(meant.iter().zip(&*sent))
                {
                    // A residual that is not finite would spoil every later step.
                    let is_kept = is_absent(value) | !value.is_finite();
                    *residual = if is_kept { *residual } else { meant - sent };
                }
            },
        );
    }
}

fn pack_block(values: &[f32], scratch: &mut [f32], packed: &mut [f16]) {
    let Some((exponent, halves)) = packed.split_last_mut() else { return };
    let largest = vectorized(
        #[inline(always)]
        || {
            let sizes = values.iter().map(|value| value.abs().to_bits());
            sizes
                .map(|size| if size < f32::INFINITY.to_bits() { size } else { 0 })
                .fold(0, u32::max)
        },
    );
    if largest <= f16::MAX.to_f32().to_bits() {
        *exponent = f16::ZERO;
        return halves.convert_from_f32_slice(values);
    }
    let shift = (largest >> 23) - 127 - 14;
    let divisor = power_of_two(shift);
    scratch.iter_mut().zip(values).for_each(|(scaled, value)| *scaled = value / divisor);
    *exponent = f16::from_bits(shift as u16);
    halves.convert_from_f32_slice(scratch);
}

/// Undoes [`pack`].
pub fn unpack(packed: &[f16], values: &mut [f32]) {
    for (packed, values) in packed.chunks(BLOCK + 1).zip(values.chunks_mut(BLOCK)) {
        let Some((exponent, halves)) = packed.split_last() else { continue };
        halves.convert_to_f32_slice(values);
        if exponent.to_bits() != 0 {
            let factor = power_of_two(u32::from(exponent.to_bits()).min(LARGEST_SHIFT));
            for value in values.iter_mut().filter(|value| value.is_finite()) {
                *value = (*value * factor).clamp(f32::MIN, f32::MAX);
            }
        }
    }
}

/// Adds packed values to `sums`, in `f32`.
pub fn accumulate(packed: &[f16], sums: &mut [f32]) {
    let mut buffer = [0.0; BLOCK];
    for (packed, sums) in packed.chunks(BLOCK + 1).zip(sums.chunks_mut(BLOCK)) {
        let values = &mut buffer[..sums.len()];
        unpack(packed, values);
        vectorized(
            #[inline(always)]
            || sums.iter_mut().zip(&*values).for_each(|(sum, &value)| *sum = add(*sum, value)),
        );
    }
}

/// The sum of two finite numbers stops at the largest `f32`.
#[inline(always)]
fn add(one: f32, other: f32) -> f32 {
    let sum = one + other;
    if one.is_finite() & other.is_finite() { sum.clamp(f32::MIN, f32::MAX) } else { sum }
}

fn power_of_two(exponent: u32) -> f32 {
    f32::from_bits((127 + exponent) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(values: &[f32], residuals: Option<&mut [f32]>) -> Vec<f32> {
        let (mut packed, mut back) = (vec![f16::ZERO; packed_len(values.len())], values.to_vec());
        pack(values, residuals, &mut packed);
        unpack(&packed, &mut back);
        back
    }

    #[test]
    fn values_in_range_round_as_f16_does_and_larger_ones_keep_their_size() {
        let mut values = Vec::from_iter((0..2500).map(|i| (i as f32 - 900.0).powi(3) * 1e-5));
        let rounded = Vec::from_iter(values.iter().map(|&value| f16::from_f32(value).to_f32()));
        assert_eq!(round_trip(&values, None), rounded);
        for large in [65505.0, 65536.0, -1e9, f32::MAX, f32::MIN] {
            values[1500] = large;
            let back = round_trip(&values, None);
            assert!((back[1500] / large - 1.0).abs() < 1e-3, "{large} became {}", back[1500]);
            assert_eq!((&back[..1024], &back[2048..]), (&rounded[..1024], &rounded[2048..]));
        }
    }

    #[test]
    fn a_residual_outlasts_a_missing_or_broken_gradient() {
        let mut residuals = [0.0; 3];
        assert_eq!(round_trip(&[2e-8; 3], Some(&mut residuals)), [0.0; 3]);
        let broken = round_trip(&[ABSENT, f32::NAN, f32::INFINITY], Some(&mut residuals));
        assert!(broken[0] == 0.0 && broken[1].is_nan() && broken[2] == f32::INFINITY);
        assert_eq!(round_trip(&[2e-8; 3], Some(&mut residuals)), [2_f32.powi(-24); 3]);
    }
}
