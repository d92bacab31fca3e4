//! Data-parallel training by all-reduce, as in DDP, or through parameter servers. It works on named `f32` buffers and
//! needs no tensor library.
//!
//! A [`Variable`] describes one parameter tensor, and a *worker* is a rank that computes gradients. A [`Strategy`]
//! gives each variable a *synchronizer*, which is an all-reduce or a parameter server. A [`Replica`] is one worker's
//! copy of the model, trained by such a strategy. [`Gradients`] only averages gradients, for use with your own
//! optimizer. `docs/synchronizers.md` describes the synchronization modes and the strategy files.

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
