//! Shards a model's optimizer state, gradients and parameters across ranks, as DeepSpeed's ZeRO and PyTorch's FSDP do,
//! and can offload the shards to host memory or disk.
//!
//! Start from [`Sharded`], which works on named `f32` buffers and needs no tensor library. `docs/zero.md` describes the
//! stages.

mod sharded;

pub use sharded::{Gathered, Sharded};

pub use crate::params::{ElementWise, Footprint, StepOf};
