//! Vector kernels. Each is plain Rust that the compiler vectorizes once for each instruction set,
//! chosen at run time, so vector and tail code round alike.

mod lanes;
pub mod optimizer;
mod reduce;

pub use reduce::{Operand, Reducer, Stage};

/// Runs `body` compiled for the widest vectors that this processor has.
///
/// Only inlined code benefits: mark the closure and what it calls `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}
