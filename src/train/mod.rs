//! Trains a Llama, Mistral or Qwen model, as `rankwise train` does. Start from [`Trainer`]. [`Export`] converts a
//! checkpoint into a Hugging Face model, and [`Generator`] generates text with a model.

mod batch;
mod best;
mod data;
mod decoder;
mod device;
mod elastic;
mod export;
mod generate;
mod hub;
mod inputs;
mod launcher;
mod memory;
mod metrics;
mod models;
mod origin;
mod output;
mod passes;
mod plan;
mod preview;
mod resume;
mod setup;
mod simulated;
mod source;
mod start;
mod stop;
mod template;
mod tensorboard;
mod tokenizer;
mod trainer;
mod trainer_state;

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub use data::Row;
pub use device::GpuMemory;
pub use export::Export;
pub use generate::{Generation, Generator, Prompt, Sampling};
pub use hub::download;
pub use memory::{MemoryPlan, RankMemory};
pub use plan::{Layout, Plan, Rates};
pub use preview::Preview;
pub use setup::Setup;
pub use trainer::{Step, Trainer};

/// The result of a training operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why training could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong, or a collective failed.
    #[error(transparent)]
    Runtime(#[from] crate::Error),

    /// A tensor operation failed.
    #[error(transparent)]
    Tensor(#[from] candle_core::Error),

    /// The model cannot be found, read, or computed exactly.
    #[error("model {}: {problem}", path.display())]
    #[non_exhaustive]
    Model {
        /// The model's file, folder or name on the hub.
        path: PathBuf,
        /// What is wrong.
        problem: String,
    },

    /// The data cannot be read.
    #[error("data {}{}: {problem}", path.display(), line.map(|n| format!(", line {n}")).unwrap_or_default())]
    #[non_exhaustive]
    Data {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1, if one is at fault.
        line: Option<usize>,
        /// What is wrong.
        problem: String,
    },

    /// The trained model cannot be saved.
    #[error("output {}: {problem}", path.display())]
    #[non_exhaustive]
    Output {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong.
        problem: String,
    },

    /// The training loss, its gradient or the evaluation loss is not finite. A gradient that is not finite is never
    /// applied to the weights.
    #[error(
        "training diverged in step {step}: the loss is {loss} and the gradient's norm {grad_norm}"
    )]
    #[non_exhaustive]
    Diverged {
        /// The step, counted from 1.
        step: usize,
        /// The step's training loss, or its evaluation loss if that is what diverged.
        loss: f64,
        /// The norm of the step's gradient.
        grad_norm: f64,
    },
}

impl From<crate::nn::Error> for Error {
    fn from(error: crate::nn::Error) -> Self {
        match error {
            crate::nn::Error::Runtime(error) => Self::Runtime(error),
            crate::nn::Error::Tensor(error) => Self::Tensor(error),
        }
    }
}

impl From<crate::ops::Error> for Error {
    fn from(error: crate::ops::Error) -> Self {
        crate::nn::Error::from(error).into()
    }
}

impl From<crate::checkpoint::pretrained::FileError> for Error {
    fn from(error: crate::checkpoint::pretrained::FileError) -> Self {
        Self::Model { path: error.path, problem: error.problem }
    }
}

impl Error {
    fn model(path: impl AsRef<Path>, problem: impl Display) -> Self {
        Self::Model { path: path.as_ref().to_owned(), problem: problem.to_string() }
    }

    fn output(path: &Path, problem: impl Display) -> Self {
        Self::Output { path: path.to_owned(), problem: problem.to_string() }
    }

    fn setting(key: &str, problem: impl Display) -> Self {
        crate::config::refuse(key, problem).into()
    }
}

/// Refuses a key that is `given` only in another letter case, since it would be ignored.
fn check_case<'a>(key: &str, given: impl Iterator<Item = &'a str> + Clone) -> Result<(), String> {
    let twin = given.clone().find(|it| it.eq_ignore_ascii_case(key));
    match twin.filter(|_| given.clone().all(|it| it != key)) {
        Some(twin) => Err(format!("the key {twin:?} must be written {key:?}")),
        None => Ok(()),
    }
}
