//! Vector kernels. Each is plain Rust that the compiler vectorizes once for each instruction set,
//! chosen at run time, so vector and tail code round alike.

pub mod compress;
mod copy;
mod f16c;
pub(crate) mod lanes;
pub mod optimizer;
mod reduce;
pub mod squares;

pub(crate) use copy::{copy, copy_past_caches, copy_piece, prefetch_start};
pub use reduce::{Operand, Reducer, Stage};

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
