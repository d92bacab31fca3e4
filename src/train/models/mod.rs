//! The models that the trainer runs: their sizes, weights, adapters, stages and passes.

pub(super) mod activations;
pub(super) mod architecture;
pub(super) mod freeze;
pub(super) mod llama;
pub(super) mod lora;
pub(super) mod stages;
pub(super) mod weights;
