//! ZeRO: the ranks divide a model's state among them, and may keep their shards off the device. It
//! works on named `f32` buffers, with no tensor library. `docs/zero.md` describes the stages.

mod gathers;
mod kept;
mod layout;
mod reductions;
mod rule;
mod saving;
mod sharded;
mod step;

pub use gathers::Gathered;
pub use layout::Footprint;
pub use rule::{ElementWise, StepOf};
pub use sharded::Sharded;
