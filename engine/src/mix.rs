//! SplitMix64, which the simulator, dropout and the order of rows all draw from.

/// What its state grows by for each word.
pub(crate) const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// Word number `place` of the sequence that starts at `state`. Checkpoints rely on it staying as it is.
#[inline]
pub fn mix(state: u64, place: u64) -> u64 {
    let x = state.wrapping_add(place.wrapping_add(1).wrapping_mul(STRIDE));
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
