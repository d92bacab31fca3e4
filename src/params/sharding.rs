//! How the ranks that divide the data also divide a variable's state.

use std::ops::Range;

use rankwise_actors::offload::Tier;
use rankwise_engine::compute::words;

use super::{Execution, Variable};
use crate::{Config, DType};

/// One variable's placement on the data axis, and the tier of its working copy. All lengths are in
/// words of four bytes.
#[derive(Clone, Copy)]
pub(super) struct Sharding {
    pub(super) size: usize,
    /// The values that each rank owns, with padding. Under ZeRO it is even, so that narrow ones fill words.
    pub(super) shard: usize,
    /// The number of shards.
    pub(super) parts: usize,
    /// The type of the working copy.
    pub(super) dtype: DType,
    /// Whether a use widens that to `f32`.
    pub(super) is_widened: bool,
    /// Whether a rank has only its shard of the working copy.
    pub(super) is_gathered: bool,
    /// Whether that shard is the `f32` one, which is rounded for each gather.
    pub(super) is_rounded_late: bool,
    /// Where the working copy lives.
    pub(super) tier: Tier,
    pub(super) is_frozen: bool,
    /// Whether the working copy is all that is kept of it.
    is_pretrained: bool,
    /// Whether its gradient waits for the end of the pass. Ranks may use a whole variable at different
    /// points between their gathers, and one that waited for its reduction there could block them. With
    /// streams, small gradients wait at every stage, to travel together.
    pub(super) is_reduced_last: bool,
}

/// Ops that compute in `f32` can widen any type, so a narrow pretrained weight keeps its own.
fn working_dtype(variable: &Variable, precision: DType, param_dtype: DType) -> DType {
    match precision {
        DType::F32 => variable.pretrained.filter(|&it| it != DType::F32).unwrap_or(param_dtype),
        narrow => narrow,
    }
}

impl Sharding {
    /// Every rank has all of it, on the device.
    pub(super) fn replicated(variable: &Variable, precision: DType) -> Self {
        let dtype = working_dtype(variable, precision, DType::F32);
        Self {
            size: variable.size(),
            shard: variable.size(),
            parts: 1,
            dtype,
            is_widened: dtype != precision,
            is_pretrained: variable.pretrained.is_some(),
            is_gathered: false,
            is_rounded_late: false,
            tier: Tier::Device,
            is_frozen: variable.is_frozen,
            is_reduced_last: false,
        }
    }

    /// As `[zero]` and `[offload]` say, in `parts` shards.
    pub(super) fn new(
        variable: &Variable,
        parts: usize,
        Execution { precision, has_streams, .. }: Execution,
        Config { zero, offload, .. }: &Config,
    ) -> Self {
        let size = variable.size();
        let is_small = size <= zero.keep_whole / size_of::<f32>();
        let is_gathered = zero.stage == 3 && parts > 1 && !is_small;
        let dtype = working_dtype(variable, precision, zero.param_dtype);
        let is_pretrained = variable.pretrained.is_some();
        Self {
            shard: size.div_ceil(parts).next_multiple_of(2),
            is_gathered,
            is_pretrained,
            is_rounded_late: is_gathered
                && !is_pretrained
                && [offload.params, offload.optimizer] == [Tier::Device; 2],
            tier: if is_small { Tier::Device } else { offload.params },
            dtype,
            is_widened: dtype != precision,
            is_frozen: variable.is_frozen,
            is_reduced_last: is_small && (has_streams || zero.stage == 3 && parts > 1),
            size,
            parts,
        }
    }

    pub(super) fn padded(self) -> usize {
        self.shard * self.parts
    }

    /// The values of the variable that `rank` owns.
    pub(super) fn range(self, rank: usize) -> Range<usize> {
        let start = rank % self.parts * self.shard;
        start.min(self.size)..(start + self.shard).min(self.size)
    }

    pub(super) fn shard_words(self) -> usize {
        words(self.dtype, self.shard)
    }

    /// Of the working copy that a rank keeps.
    pub(super) fn working_words(self) -> usize {
        match (self.is_rounded_late, self.is_gathered) {
            (true, _) => self.shard,
            (false, true) => self.shard_words(),
            (false, false) => self.shard_words() * self.parts,
        }
    }

    /// Whether each rank keeps a whole working copy, which is gathered after each update.
    pub(super) fn is_regathered(self) -> bool {
        !self.is_gathered && self.parts > 1
    }

    /// Whether the `f32` shard that is updated is apart from the working copy.
    pub(super) fn has_master(self) -> bool {
        self.dtype != DType::F32 && !self.is_rounded_late && !self.is_pretrained
            || self.is_regathered() && !self.is_frozen
    }

    /// Whether a narrow working copy has its only weights.
    pub(super) fn is_only_narrow(self) -> bool {
        self.is_pretrained && self.dtype != DType::F32
    }

    /// Whether a use has to wait for a transfer.
    pub(super) fn travels(self) -> bool {
        self.is_gathered || self.tier != Tier::Device
    }

    /// The room on the device for its working copy on the way to a use.
    pub(super) fn fetch_words(self) -> usize {
        match (self.is_gathered, self.travels()) {
            (true, _) => self.shard_words() * (1 + self.parts),
            (false, true) => self.working_words(),
            (false, false) => 0,
        }
    }

    pub(super) fn widened_words(self) -> usize {
        if self.is_widened { self.padded() } else { 0 }
    }
}
