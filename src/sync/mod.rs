//! Keeps the ranks' variables in step. It works on named `f32` buffers, with no tensor library.
//!
//! A [`Strategy`] gives each [`Variable`] a synchronizer: an all-reduce or a parameter server. A
//! [`Replica`] trains by one. [`Gradients`] is the all-reduce alone, for your own optimizer.
//! `docs/synchronizers.md` describes the modes and the files.

mod gradients;
mod overview;
mod replica;

pub use gradients::Gradients;
pub use overview::{Overview, RankBytes, VariablePlaces};
pub use replica::Replica;

pub use crate::config::sync::{Builder, Compressor};
pub use crate::params::strategy::{
    AllReduceSynchronizer, Node, PSSynchronizer, Strategy, Synchronizer,
};
pub use crate::params::{Residuals, Update, Variable};
