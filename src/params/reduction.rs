//! Gradients that are reduced together, and the calls that do it.

use std::mem::take;

use half::f16;
use rankwise_actors::offload::{OnDevice, SourceSender, tensor_mut};
use rankwise_engine::gradient::{Gradient, TreeSum};
use rankwise_engine::kernel::compress::{ABSENT, accumulate, pack, packed_len, unpack};

use super::Compute;
use crate::config::sync::Compressor;
use crate::group::agreement::private_subgroup;
use crate::{Error, Group, ReduceOp, Result};

/// What goes to the lane with a reduction, and comes back. Gradients are this rank's before it, and
/// the result after it.
pub(super) struct Contents {
    /// The gradients of a dense bucket.
    pub(super) dense: Option<OnDevice>,
    /// Room for this rank's shard of them if they are reduce-scattered, or for all ranks' slices of it.
    pub(super) shard: Option<OnDevice>,
    /// Gradients that are sparse or compressed, which the host reduces.
    pub(super) on_host: Gradient,
    pub(super) compression: Compression,
}

/// What a compressor keeps from step to step.
#[derive(Default)]
pub(super) struct Compression {
    /// What rounding has lost of this rank's gradients, and of the sums of its slice.
    pub(super) residuals: [Vec<f32>; 2],
    packed: [Vec<f16>; 3],
}

/// The groups of `zero.shard_size`: gradients are reduce-scattered within one copy of the state, and each
/// shard is then all-reduced across the copies.
#[derive(Clone)]
pub(super) struct Hybrid {
    pub(super) shards: Group,
    /// The ranks that hold the same shards as this one.
    pub(super) replicas: Group,
}

impl Hybrid {
    /// This is a collective on `group`, and it blocks.
    pub(super) fn new(group: &Group, shard_size: usize) -> Result<Self> {
        let shards = private_subgroup(group, group.rank() / shard_size, "gradients")?;
        Ok(Self {
            shards,
            replicas: private_subgroup(group, group.rank() % shard_size, "replicas")?,
        })
    }

    pub(super) fn named(&self, name: &str) -> Self {
        Self { shards: self.shards.named(name), replicas: self.replicas.named(name) }
    }

    pub(super) fn fail(&self, error: &Error) {
        [&self.shards, &self.replicas].into_iter().for_each(|group| group.fail(error.clone()));
    }
}

/// How a bucket is reduced.
#[derive(Clone)]
pub(super) struct Reduction {
    pub(super) group: Group,
    pub(super) op: ReduceOp,
    pub(super) compressor: Compressor,
    /// The length of a row, if the bucket is one sparse piece.
    pub(super) row_width: Option<usize>,
    /// The number of its values when it is dense.
    pub(super) len: usize,
    /// How many ranks divide the result. With 1, each gets all of it.
    pub(super) shards: usize,
    /// If those are fewer than the group, but several.
    pub(super) hybrid: Option<Hybrid>,
    /// Whether the gradients travel unreduced, for a sum in [the order of the micro-batches](super::ordered).
    pub(super) is_ordered: bool,
}

impl Reduction {
    /// Compressed or ordered, each rank sums a slice of this length.
    pub(super) fn slice_len(&self) -> usize {
        self.len.div_ceil(self.group.size())
    }

    pub(super) fn padded_len(&self) -> usize {
        let is_sliced = self.compressor != Compressor::NoneCompressor || self.is_ordered;
        if is_sliced && self.shards == 1 { self.slice_len() * self.group.size() } else { self.len }
    }

    pub(super) fn has_feedback(&self) -> bool {
        self.compressor == Compressor::HorovodCompressorEF
    }

    /// The length of this rank's result.
    pub(super) fn result_len(&self) -> usize {
        if self.is_ordered { self.slice_len() } else { self.padded_len() / self.shards }
    }

    /// The length of the ordered sums of all ranks that have the same shard.
    pub(super) fn gathered_len(&self) -> usize {
        self.slice_len() * (self.group.size() / self.shards)
    }

    /// The room that its call needs beside the input, if it does not work in place.
    pub(super) fn output_len(&self) -> Option<usize> {
        match self.is_ordered {
            true => (self.group.size() > 1).then(|| self.slice_len() * self.group.size()),
            false => (self.shards > 1).then(|| self.result_len()),
        }
    }

    pub(super) fn is_packed(&self) -> bool {
        self.row_width.is_none() && self.compressor != Compressor::NoneCompressor
    }

    pub(super) fn compression(&self) -> Compression {
        let summed = if self.row_width.is_some() { 0 } else { self.slice_len() };
        let lens = if self.has_feedback() { [self.padded_len(), summed] } else { [0; 2] };
        Compression { residuals: lens.map(|len| vec![0.0; len]), ..Compression::default() }
    }

    /// Takes its calls' places in the program order, if they are on the device's values.
    pub(super) fn take_turns(&mut self, compute: &Compute) {
        match &mut self.hybrid {
            _ if self.row_width.is_some() || self.compressor != Compressor::NoneCompressor => {}
            None => self.group = compute.next_call(&self.group),
            Some(Hybrid { shards, replicas }) => {
                *shards = compute.next_call(shards);
                *replicas = compute.next_call(replicas);
            }
        }
    }

    /// `source` gets the input of a call that does not work in place.
    pub(super) async fn run(
        self,
        mut contents: Contents,
        source: SourceSender,
    ) -> Result<Contents> {
        match (self.row_width, contents.dense.as_mut()) {
            (Some(width), _) => self.sum_rows(&mut contents, width).await?,
            (None, Some(dense)) if !self.is_packed() => {
                self.reduce(dense, contents.shard.take(), source).await?;
                return Ok(contents);
            }
            (None, _) => self.sum_packed(&mut contents).await?,
        }
        if self.op == ReduceOp::Average {
            let ranks = self.group.size() as f32;
            contents.on_host.values.iter_mut().for_each(|sum| *sum /= ranks);
        }
        Ok(contents)
    }

    /// An all-reduce, or a reduce-scatter or an all-to-all whose `shard` takes the place of `dense`.
    async fn reduce(
        &self,
        dense: &mut OnDevice,
        shard: Option<OnDevice>,
        source: SourceSender,
    ) -> Result<()> {
        let len = dense.len() + shard.as_ref().map_or(0, OnDevice::len);
        let group = self.hybrid.as_ref().map_or(&self.group, |hybrid| &hybrid.shards);
        let group = group.room(len * size_of::<f32>()).await;
        let input = take(tensor_mut(dense)).typed::<f32>();
        let result = match shard {
            None => group.all_reduce(input, self.op).await?,
            Some(mut shard) => {
                let output = take(tensor_mut(&mut shard)).typed();
                let (input, output) = match self.is_ordered {
                    true => group.all_to_all(input, output).await?,
                    false => group.reduce_scatter(input, output, self.op).await?,
                };
                *tensor_mut(dense) = input.tensor();
                source.send(std::mem::replace(dense, shard));
                match &self.hybrid {
                    Some(Hybrid { replicas, .. }) => {
                        replicas
                            .room(dense.len() * size_of::<f32>())
                            .await
                            .all_reduce(output, self.op)
                            .await?
                    }
                    None => output,
                }
            }
        };
        *tensor_mut(dense) = result.tensor();
        Ok(())
    }

    /// Each rank gets all ranks' share of its slice, and sends their sum to all.
    async fn sum_packed(&self, contents: &mut Contents) -> Result<()> {
        let values = &mut contents.on_host.values;
        let Compression { residuals: [own, summed], packed } = &mut contents.compression;
        let (slice, ranks) = (self.slice_len(), self.group.size());
        if slice == 0 {
            return Ok(());
        }
        let ([mut sent, mut received, mut sum], part) = (take(packed), packed_len(slice));
        for (buffer, parts) in [(&mut sent, ranks), (&mut received, ranks), (&mut sum, 1)] {
            buffer.resize(parts * part, f16::ZERO);
        }
        let mut residuals = own.chunks_mut(slice);
        for (values, packed) in values.chunks(slice).zip(sent.chunks_mut(part)) {
            pack(values, residuals.next(), packed);
        }
        let bytes = 2 * size_of_val(&sent[..]);
        (sent, received) = self.group.room(bytes).await.all_to_all(sent, received).await?;

        let sums = &mut values[..slice];
        sums.fill(ABSENT);
        received.chunks(part).for_each(|packed| accumulate(packed, sums));
        pack(sums, self.has_feedback().then_some(summed), &mut sum);
        (sum, received) = self.group.room(bytes).await.all_gather(sum, received).await?;

        received.chunks(part).zip(values.chunks_mut(slice)).for_each(|(from, to)| unpack(from, to));
        *packed = [sent, received, sum];
        Ok(())
    }

    /// Every rank gets all ranks' rows, and sums them as a dense all-reduce would.
    async fn sum_rows(&self, contents: &mut Contents, width: usize) -> Result<()> {
        let Gradient { rows, values } = take(&mut contents.on_host);
        let (rows, ranks) = (rows.unwrap_or_default(), self.group.size());
        let counts = self.gather(vec![rows.len() as u64], &vec![1; ranks]).await?;
        let counts = Vec::from_iter(counts.iter().map(|count| count[0] as usize));
        let all_rows = self.gather(rows.iter().map(|&row| row as u64).collect(), &counts).await?;

        let lens = Vec::from_iter(counts.iter().map(|count| count * width));
        let all_values = if self.compressor == Compressor::NoneCompressor {
            self.gather(values, &lens).await?
        } else {
            let packed =
                self.pack_rows(&rows, &values, &mut contents.compression.residuals[0], width);
            let packed_lens = Vec::from_iter(lens.iter().copied().map(packed_len));
            let unpacked = |(packed, len): (Vec<f16>, usize)| {
                let mut values = vec![0.0; len];
                unpack(&packed, &mut values);
                values
            };
            self.gather(packed, &packed_lens).await?.into_iter().zip(lens).map(unpacked).collect()
        };
        let mut sum = TreeSum::default();
        for (rank, (rows, values)) in all_rows.into_iter().zip(all_values).enumerate() {
            let rows = Some(rows.into_iter().map(|row| row as usize).collect());
            sum.insert(rank, Gradient { rows, values });
        }
        contents.on_host = sum.take().unwrap_or_default();
        Ok(())
    }

    /// A row's residual waits in `table` until that row is next sent.
    fn pack_rows(
        &self,
        rows: &[usize],
        values: &[f32],
        table: &mut [f32],
        width: usize,
    ) -> Vec<f16> {
        let mut packed = vec![f16::ZERO; packed_len(values.len())];
        if !self.has_feedback() {
            pack(values, None, &mut packed);
            return packed;
        }
        let mut residuals =
            Vec::from_iter(rows.iter().map(|row| &table[row * width..][..width])).concat();
        pack(values, Some(&mut residuals), &mut packed);
        for (row, residuals) in rows.iter().zip(residuals.chunks(width.max(1))) {
            table[row * width..][..width].copy_from_slice(residuals);
        }
        packed
    }

    /// Each rank's `own`, whose lengths are `lens`.
    async fn gather<T: crate::Element>(&self, own: Vec<T>, lens: &[usize]) -> Result<Vec<Vec<T>>> {
        let all = vec![T::default(); lens.iter().sum()];
        let group = self.group.room(size_of_val(&own[..]) + size_of_val(&all[..])).await;
        let mut all = group.all_gather_uneven(own, all, lens).await?.1.into_iter();
        Ok(lens.iter().map(|&len| all.by_ref().take(len).collect()).collect())
    }
}
