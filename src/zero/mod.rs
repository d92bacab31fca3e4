//! ZeRO: the ranks divide a model's state among them, and may keep their shards off the device. It
//! works on named `f32` buffers, with no tensor library. `docs/zero.md` describes the stages.

mod sharded;

pub use sharded::{Gathered, Sharded};

pub use crate::params::{ElementWise, Footprint, StepOf};
