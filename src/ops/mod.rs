//! The differentiable ops of a transformer, each written once against [`Kernels`], and the [`Tape`] that
//! runs them backward. Activations are matrices of the shape `[tokens, width]`.
//!
//! [`Kernels`]: rankwise_engine::compute::Kernels

mod attention;
mod context;
pub(crate) mod context_parallel;
pub(crate) mod cross_entropy;
mod embedding;
pub(crate) mod exchange;
mod heads;
#[cfg(feature = "train")]
mod kv_cache;
mod linear;
mod lora;
mod param;
pub(crate) mod recompute;
mod rms_norm;
mod rope;
mod swiglu;
#[cfg(feature = "train")]
mod tape;

pub(crate) use attention::{Attend, Sequences};
pub(crate) use context::Context;
pub(crate) use cross_entropy::CrossEntropy;
pub(crate) use embedding::{Embedding, check_ids};
pub use heads::{HeadShare, Heads};
#[cfg(feature = "train")]
pub(crate) use kv_cache::KvCache;
pub(crate) use linear::Linear;
pub(crate) use lora::Adapter;
pub(crate) use param::{Param, Params, SharedStore};
pub(crate) use rankwise_engine::compute::{Tensor, View};
pub(crate) use rms_norm::RmsNorm;
pub use rope::Rotary;
pub(crate) use swiglu::SwiGlu;
#[cfg(feature = "train")]
pub(crate) use tape::Tape;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Runtime(#[from] crate::Error),
    /// An op was given what it cannot take.
    #[error("{0}")]
    Argument(String),
}

/// Returns an [`Error::Argument`] with this text.
macro_rules! bail {
    ($($text:tt)*) => { return Err($crate::ops::Error::Argument(format!($($text)*))) };
}
use bail;

/// One use of an op. It holds what its backward pass needs beside its input.
pub(crate) trait Op: Send + 'static {
    /// `backward` must end the use of each of these once.
    fn parameters(&self) -> &[Param] {
        &[]
    }

    /// Checks the input's shape, which the other methods then rely on.
    fn check(&self, shape: [usize; 2]) -> Result<()>;

    fn forward(&mut self, context: &Context, input: View<'_>) -> Result<Tensor>;

    /// After `forward`, where its output must be put if `backward` needs that.
    fn kept_output(&mut self) -> Option<&mut std::sync::Arc<Tensor>> {
        None
    }

    /// After `forward`, whether `backward` reads the input.
    #[cfg(feature = "train")]
    fn needs_input(&self) -> bool {
        true
    }

    /// Takes the output's gradient, and gives the input's.
    fn backward(
        &mut self,
        context: &Context,
        input: View<'_>,
        upstream: View<'_>,
    ) -> Result<Tensor>;
}
