//! The `[lora]` section.

use std::path::PathBuf;

use super::keys::{BELOW_ONE, POSITIVE};
use super::paths::OnePath;
use super::reader::Reader;
use super::rules::{Flag, Many, OrNone, Text, Whole};

pub(crate) const MAX_LORA_RANK: usize = 1 << 14;

/// The `[lora]` section. With `rank` or `path`, the model is frozen and low-rank adapters are trained.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The adapters' rank, which is PEFT's `r`.
    pub rank: Option<usize>,
    /// PEFT's `lora_alpha`: an adapter's output is multiplied by `alpha / rank`. The default is twice the rank.
    pub alpha: Option<f64>,
    /// The dropout probability for an adapter's inputs during training; 0 by default.
    pub dropout: Option<f64>,
    /// Names or patterns of the linear layers that get an adapter, like PEFT's `target_modules`. The default is every
    /// linear layer in the transformer blocks.
    pub targets: Vec<String>,
    /// The folder of a PEFT adapter to start from. Its settings are used, and only `dropout` may be changed.
    pub path: Option<PathBuf>,
    /// Whether the adapters are merged into the weights and a whole model is saved. Otherwise only the adapters are
    /// saved.
    pub merge: bool,
}

impl LoraConfig {
    pub(crate) fn is_on(&self) -> bool {
        self.rank.is_some() || self.path.is_some()
    }
}

pub(super) fn read(reader: &mut Reader, lora: &mut LoraConfig) {
    reader.read("lora.rank", &mut lora.rank, OrNone(Whole(1..=MAX_LORA_RANK)));
    reader.read("lora.alpha", &mut lora.alpha, OrNone(POSITIVE));
    reader.read("lora.dropout", &mut lora.dropout, OrNone(BELOW_ONE));
    reader.read_list("lora.targets", &mut lora.targets, Many(Text));
    reader.read("lora.path", &mut lora.path, OrNone(OnePath));
    reader.read("lora.merge", &mut lora.merge, Flag);

    if lora.is_on() {
        return;
    }
    // An override of "none" turns off the whole of a file's section.
    if reader.has("lora.rank") || reader.has("lora.path") {
        *lora = LoraConfig::default();
    } else if *lora != LoraConfig::default() {
        reader.refuse("lora.rank", "the other keys of [lora] need it, or lora.path");
    }
}
