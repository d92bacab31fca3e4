//! All integration tests, in one binary so that it is linked once.

mod backends;
#[cfg(feature = "cli")]
mod cli;
mod config;
mod conformance;
mod elastic;
mod embedding;
mod failures;
#[cfg(feature = "cli")]
mod finetune;
mod fork;
#[cfg(feature = "candle")]
mod frozen;
#[cfg(all(feature = "cli", feature = "cuda"))]
mod gpu;
mod hosts;
#[cfg(feature = "train")]
mod inputs;
mod membership;
#[cfg(feature = "candle")]
mod nn;
mod numerics;
#[cfg(feature = "train")]
mod parallel;
mod processes;
mod queueing;
mod recovery;
#[cfg(feature = "train")]
mod reproducible;
mod sim;
mod stats;
mod support;
mod sync;
#[cfg(feature = "train")]
mod tensor;
#[cfg(feature = "train")]
mod training;
mod zero;
