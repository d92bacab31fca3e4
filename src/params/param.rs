//! What a rank keeps of one variable.

use std::ops::Range;
use std::sync::OnceLock;

use rankwise_actors::offload::Tier;
use rankwise_engine::compute::{Kernels, View};

use super::Unsharded;
use super::sharding::Sharding;
use super::tiered::{Memory, Tiered};
use crate::{DType, Result};

pub(super) struct Param {
    pub(super) sharding: Sharding,
    /// The weights that ops use, or this rank's shard of them. What servers hold of a sparse variable
    /// is not here.
    pub(super) working: Tiered,
    /// At least one. Only state that streams through a device has several.
    pub(super) chunks: Vec<Chunk>,
    /// How often it has been updated.
    pub(super) steps: u64,
    /// A whole `f32` copy on the host, if one has been asked for since the last step.
    pub(super) pulled: OnceLock<Unsharded>,
}

/// The optimizer's state for a range of this rank's shard.
pub(super) struct Chunk {
    pub(super) range: Range<usize>,
    /// The `f32` weights, if they are apart from the working copy.
    pub(super) master: Option<Tiered>,
    /// One after another.
    pub(super) moments: Tiered,
}

impl Param {
    /// The optimizer's state is in `tier`, in chunks of up to `chunk_len` values.
    pub(super) fn new(
        sharding: Sharding,
        moments: usize,
        (tier, chunk_len): (Tier, usize),
        memory: &Memory,
    ) -> Result<Self> {
        let tiered = |len, tier| Tiered::new(&memory.offload, len, tier);
        let chunk = |start: usize| {
            let range = start..sharding.shard.min(start.saturating_add(chunk_len));
            Ok(Chunk {
                master: sharding.has_master().then(|| tiered(range.len(), tier)).transpose()?,
                moments: tiered(if sharding.is_frozen { 0 } else { range.len() * moments }, tier)?,
                range,
            })
        };
        Ok(Self {
            working: tiered(sharding.working_words(), sharding.tier)?,
            chunks: (0..sharding.shard.max(1))
                .step_by(chunk_len)
                .map(chunk)
                .collect::<Result<_>>()?,
            steps: 0,
            pulled: OnceLock::new(),
            sharding,
        })
    }

    /// Where the `f32` weights are, if they are in one chunk as a replica's are.
    pub(super) fn weights(&self) -> &Tiered {
        self.chunks[0].master.as_ref().unwrap_or(&self.working)
    }

    pub(super) fn weights_mut(&mut self) -> &mut Tiered {
        self.chunks[0].master.as_mut().unwrap_or(&mut self.working)
    }

    /// A copy of the `f32` weights on the host.
    pub(super) fn read_weights(&self, memory: &Memory) -> Result<Vec<f32>> {
        if self.sharding.is_only_narrow() {
            let words = self.working.read(memory)?;
            let copies = if self.sharding.is_gathered { 1 } else { self.sharding.parts };
            let shape = [1, copies * self.sharding.shard];
            let narrow = View::from(&words[..]).prefix_as(self.sharding.dtype, shape)?;
            return memory.compute.host.cast(narrow, DType::F32)?.into_vec();
        }
        let mut masters = self.chunks.iter().filter_map(|chunk| chunk.master.as_ref());
        let mut weights = masters.next().unwrap_or(&self.working).read(memory)?.into_owned();
        for master in masters {
            weights.extend_from_slice(&master.read(memory)?);
        }
        Ok(weights)
    }

    /// Adds the values of each moment to one of `moments`.
    pub(super) fn read_moments(&self, memory: &Memory, moments: &mut [Vec<f32>]) -> Result<()> {
        for chunk in &self.chunks {
            let all = chunk.moments.read(memory)?;
            let own = moments.iter_mut().zip(all.chunks(chunk.range.len().max(1)));
            own.for_each(|(moment, values)| moment.extend_from_slice(values));
        }
        Ok(())
    }

    /// Replaces the moments. They may lack the shard's padding.
    pub(super) fn write_moments(
        &mut self,
        memory: &Memory,
        moments: &[impl AsRef<[f32]>],
    ) -> Result<()> {
        for Chunk { range, moments: place, .. } in &mut self.chunks {
            let len = range.len() * moments.len();
            let mut all = vec![0.0; len];
            for (own, moment) in all.chunks_mut(range.len().max(1)).zip(moments) {
                let values = within(moment.as_ref(), range);
                own[..values.len()].copy_from_slice(values);
            }
            place.replace(memory, all, len)?;
        }
        Ok(())
    }

    /// Moves the `f32` weights to the host, and leaves no working copy on the device.
    pub(super) fn take_weights(&mut self, memory: &Memory) -> Result<Vec<f32>> {
        let is_one = self.chunks.len() == 1;
        let weights =
            if is_one { self.weights_mut().take_vec(memory) } else { self.read_weights(memory) };
        self.working.vacate();
        weights
    }

    /// Moves the first `len` values of each of `count` moments to the host, end to end.
    pub(super) fn take_moments(
        &mut self,
        memory: &Memory,
        count: usize,
        len: usize,
    ) -> Result<Vec<f32>> {
        match &mut self.chunks[..] {
            _ if count == 0 => Ok(Vec::new()),
            [only] if only.range.len() == len => only.moments.take_vec(memory),
            _ => {
                let mut moments = vec![Vec::new(); count];
                self.read_moments(memory, &mut moments)?;
                Ok(Vec::from_iter(moments.iter().map(|it| &it[..len])).concat())
            }
        }
    }

    /// The reverse of [`take_moments`](Self::take_moments).
    pub(super) fn put_moments(
        &mut self,
        memory: &Memory,
        all: Vec<f32>,
        count: usize,
    ) -> Result<()> {
        let Some(len) = all.len().checked_div(count) else { return Ok(()) };
        match &mut self.chunks[..] {
            [only] if only.range.len() == len => only.moments.replace(memory, all, count * len),
            _ => {
                let moments = (0..count).map(|index| &all[index * len..][..len]);
                self.write_moments(memory, &Vec::from_iter(moments))
            }
        }
    }
}

/// The part of `range` that `values` have.
pub(super) fn within<'a>(values: &'a [f32], range: &Range<usize>) -> &'a [f32] {
    &values[range.start.min(values.len())..range.end.min(values.len())]
}
