//! The `[context_parallel]` section.

use super::MAX_RANKS;
use super::reader::Reader;
use super::rules::{Choice, Whole};

const METHODS: Choice<ContextParallelMethod> = Choice(&[
    ("auto", ContextParallelMethod::Auto),
    ("ring", ContextParallelMethod::Ring),
    ("ulysses", ContextParallelMethod::Ulysses),
]);

/// The `[context_parallel]` section, for sequences that are too long for one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextParallelConfig {
    /// The number of ranks that split each sequence's tokens in every layer, like Megatron's `context_parallel_size`.
    pub cp_size: usize,
    /// How attention is computed across the context-parallel ranks.
    pub method: ContextParallelMethod,
}

impl Default for ContextParallelConfig {
    fn default() -> Self {
        Self { cp_size: 1, method: ContextParallelMethod::Auto }
    }
}

/// How context-parallel ranks, which each hold part of a sequence, compute attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContextParallelMethod {
    /// Chooses the method that communicates fewer bytes, among those that the model allows.
    Auto,
    /// Ring Attention: keys and values pass around a ring of ranks, while each rank attends to those that it currently
    /// holds.
    Ring,
    /// DeepSpeed-Ulysses: an all-to-all gives each rank all tokens for some of the heads. It needs at least one query
    /// head for each rank.
    Ulysses,
}

pub(super) fn read(reader: &mut Reader, section: &mut ContextParallelConfig) {
    reader.read("context_parallel.cp_size", &mut section.cp_size, Whole(1..=MAX_RANKS));
    reader.read("context_parallel.method", &mut section.method, METHODS);
}
