//! Reduces two `f16` operands in one pass, with x86's instructions for that type.

use bytemuck::Pod;

use super::Operand;

/// Combines as many leading elements as fill whole vectors, as `f32`, and says how many. That is none on a
/// processor that lacks the instructions.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub(super) fn pair<A: Pod>(
    target: &mut [u8],
    operands: [Operand<'_>; 2],
    combine: impl Fn(A, A) -> A,
) -> usize {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        let bytes = target.len() / 16 * 16;
        // SAFETY: the processor has both features.
        unsafe { vectors(&mut target[..bytes], operands.map(|it| it.part(0..bytes)), combine) };
        return bytes / 2;
    }
    0
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
fn vectors<A: Pod>(target: &mut [u8], operands: [Operand<'_>; 2], combine: impl Fn(A, A) -> A) {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    super::reduce::each_pair(target, operands, |left: [u16; 8], right| {
        let mut own: [A; 8] = cast(_mm256_cvtph_ps(cast(left)));
        let other: [A; 8] = cast(_mm256_cvtph_ps(cast(right)));
        for lane in 0..8 {
            own[lane] = combine(own[lane], other[lane]);
        }
        cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(own)))
    });
}
