//! Vector kernels. Each is plain Rust that the compiler vectorizes once for each instruction set,
//! chosen at run time, so vector and tail code round alike.

pub mod compress;
mod lanes;
pub mod narrow;
pub mod optimizer;
mod reduce;

pub use reduce::{Operand, Reducer, Stage};

/// Copies between slices of one length.
///
/// For long copies the C library uses `rep movsb`, which on AMD's Zen is several times slower when
/// the target lies a few bytes past the source within its page, as a large `Vec` does past a window.
pub(crate) fn copy(from: &[u8], into: &mut [u8]) {
    const BELOW_REP_MOVSB: usize = 2048;
    for (from, into) in from.chunks(BELOW_REP_MOVSB).zip(into.chunks_mut(BELOW_REP_MOVSB)) {
        into.copy_from_slice(from);
    }
}

/// Runs `body` compiled for the widest vectors that this processor has.
///
/// Only inlined code benefits: mark the closure and what it calls `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

/// The instruction set that [`vectorized`] chooses.
pub fn instruction_set() -> &'static str {
    match pulp::Arch::new() {
        pulp::Arch::Scalar => "baseline",
        _ if cfg!(target_arch = "aarch64") => "NEON",
        _ => "AVX2 or wider",
    }
}
