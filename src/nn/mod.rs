//! Distributed training and serving of candle models.
//!
//! Three types train any model whose parameters are in a `VarMap`:
//!
//! - [`DataParallel`] averages gradients as PyTorch's DDP does, and works with any candle optimizer.
//! - [`Synchronized`] is an optimizer that follows a [`Strategy`](crate::sync::Strategy), which may use parameter
//!   servers.
//! - [`ShardedOptimizer`] is an optimizer for ZeRO stages 1 and 2.
//!
//! [`Parameters`] and [`Pass`] are for models that are built from rankwise's fused ops, or from candle code wrapped in
//! [`Pass::block`]. They overlap gradient communication with the backward pass, and also support ZeRO stage 3 (FSDP).
//!
//! [`parallel`] has Megatron-style tensor-parallel layers, which are divided among the ranks of a
//! [`Mesh`](crate::Mesh).

mod autograd;
mod block;
mod data_parallel;
mod interop;
mod ops;
pub mod parallel;
mod parameters;
mod pass;
mod plain;
mod recompute;
mod resident;
mod sharded;
mod store;
mod synchronized;
mod tensors;

pub use data_parallel::DataParallel;
pub use ops::Attention;
pub use parameters::{Form, Parameter, Parameters};
pub use pass::Pass;
pub use resident::Resident;
pub use sharded::ShardedOptimizer;
/// The name of [`Store`] in version 0.1.
#[doc(no_inline)]
pub use store::Store as Keeper;
pub use store::{Store, Weights};
pub use synchronized::{Synchronized, variables};
#[cfg(feature = "candle-cuda")]
pub use tensors::device_buffer;
pub use tensors::{TensorElement, all_reduce};
pub use {candle_core, candle_nn};

pub use crate::ops::cross_entropy::NO_TARGET;
pub use crate::ops::{HeadShare, Heads, Rotary};

/// The result of an operation on tensors across ranks.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on tensors across ranks failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The rankwise runtime reported an error, such as a failed collective or an invalid setting.
    #[error(transparent)]
    Runtime(#[from] crate::Error),
    /// A tensor operation failed, or was given the wrong shapes.
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Runtime(error) => Self::wrap(error),
            Error::Tensor(error) => error,
        }
    }
}

impl From<crate::ops::Error> for Error {
    fn from(error: crate::ops::Error) -> Self {
        match error {
            crate::ops::Error::Runtime(error) => Self::Runtime(error),
            crate::ops::Error::Argument(problem) => Self::Tensor(candle_core::Error::Msg(problem)),
        }
    }
}

impl From<crate::ops::Error> for candle_core::Error {
    fn from(error: crate::ops::Error) -> Self {
        Error::from(error).into()
    }
}
