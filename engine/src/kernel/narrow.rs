//! Working copies of weights, as words of four bytes: one `f32`, or two `f16` or `bf16`.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::vectorized;
use crate::element::DType;

/// The words that `len` values take. For a narrow type, `len` must be even.
pub fn words(dtype: DType, len: usize) -> usize {
    len / (size_of::<f32>() / dtype.size())
}

/// Rounds `values` to the nearest of `dtype`.
pub fn narrow(dtype: DType, values: &[f32], words: &mut [f32]) {
    match dtype {
        DType::F16 => bytemuck::cast_slice_mut::<_, f16>(words).convert_from_f32_slice(values),
        DType::BF16 => vectorized(
            #[inline(always)]
            || {
                let halves = bytemuck::cast_slice_mut(words).iter_mut();
                halves.zip(values).for_each(|(half, &value)| *half = bf16::from_f32(value));
            },
        ),
        _ => words.copy_from_slice(values),
    }
}

/// Undoes [`narrow`].
pub fn widen(dtype: DType, words: &[f32], values: &mut [f32]) {
    match dtype {
        DType::F16 => bytemuck::cast_slice::<_, f16>(words).convert_to_f32_slice(values),
        DType::BF16 => vectorized(
            #[inline(always)]
            || {
                let pairs = values.iter_mut().zip(bytemuck::cast_slice::<_, u16>(words));
                pairs.for_each(|(value, &half)| *value = f32::from_bits(u32::from(half) << 16));
            },
        ),
        _ => values.copy_from_slice(words),
    }
}
