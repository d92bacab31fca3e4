//! The `[context_parallel]` section.

use super::MAX_RANKS;
use super::reader::Reader;
use super::rules::{Choice, Whole};

const METHODS: Choice<ContextParallelMethod> = Choice(&[
    ("auto", ContextParallelMethod::Auto),
    ("ring", ContextParallelMethod::Ring),
    ("ulysses", ContextParallelMethod::Ulysses),
]);

/// The `[context_parallel]` section, for rows that are too long for one device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ContextParallelConfig {
    /// How many ranks divide each row's tokens through the whole model.
    pub cp_size: usize,
    /// How their queries attend to each other's keys.
    pub method: ContextParallelMethod,
}

impl Default for ContextParallelConfig {
    fn default() -> Self {
        Self { cp_size: 1, method: ContextParallelMethod::Auto }
    }
}

/// How the ranks that divide a row's tokens compute attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContextParallelMethod {
    /// Whichever of the others can serve and moves fewer bytes.
    Auto,
    /// Keys and values pass around a ring, while each rank computes with those that it has.
    Ring,
    /// An all-to-all gives each rank all tokens of some heads, as in DeepSpeed-Ulysses. It needs a query head
    /// for each rank.
    Ulysses,
}

pub(super) fn read(reader: &mut Reader, section: &mut ContextParallelConfig) {
    reader.read("context_parallel.cp_size", &mut section.cp_size, Whole(1..=MAX_RANKS));
    reader.read("context_parallel.method", &mut section.method, METHODS);
}
