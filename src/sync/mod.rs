//! Keeps the ranks' gradients in step. It works on named buffers, with no tensor library.

mod agreement;
mod gradients;

pub use gradients::Gradients;
