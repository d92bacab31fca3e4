//! The sums of `train.reproducible`, whose order is that of the micro-batches on any layout.
//!
//! A round has one micro-batch on each rank, in rank order. Its gradients travel unreduced in an all-to-all,
//! and each rank adds one slice of each to its sum. Ranks that hold the same shard gather their slices of it
//! after the last round.

use rankwise_actors::offload::{OnDevice, tensor, tensor_mut};
use rankwise_engine::kernel::squares::ExactSquares;

use super::Reducer;
use super::buckets::Buckets;
use super::flights::Flight;
use super::gathers::all_gather_into;
use super::reduction::Reduction;
use super::tiered::Open;
use crate::{Error, Group, ReduceOp, Result};

impl Buckets {
    /// Puts each rank's slice of a gradient in rank order. Only `zero.shard_size` makes that another order.
    pub(super) fn by_rank(&mut self, dense: OnDevice, reduction: &Reduction) -> Result<OnDevice> {
        if self.hybrid.is_none() {
            return Ok(dense);
        }
        let (ranks, shards, slice) = (self.group.size(), reduction.shards, reduction.slice_len());
        self.make_room(ranks * slice)?;
        let (mut sorted, shard) = (self.memory.zeros(ranks * slice)?, reduction.len / shards);
        for (replica, start) in (0..shard).step_by(slice.max(1)).enumerate() {
            let from = tensor(&dense).view().reshape([shards, shard])?;
            let from = from.columns(start..shard.min(start + slice));
            let to = tensor_mut(&mut sorted).view_mut().reshape([ranks, slice])?;
            let to = to.rows(replica * shards..(replica + 1) * shards).columns(0..from.shape()[1]);
            self.memory.kernels().copy(from, to)?;
        }
        Ok(sorted)
    }

    /// Turns the slices' sums into results, once all rounds have ended.
    pub(super) fn gather_slices(&mut self) -> Result<()> {
        for index in 0..self.all.len() {
            let bucket = &mut self.all[index];
            if let Some(slice) = bucket.result.view() {
                bucket.squares = Some(self.memory.kernels().exact_squares(slice)?);
            }
            if bucket.gathered.is_some() {
                self.gather_slice(index)?;
            }
        }
        while self.settle_one()? {}
        Ok(())
    }

    fn gather_slice(&mut self, index: usize) -> Result<()> {
        let reduction = &self.all[index].reduction;
        let replicas = self.hybrid.as_ref().map_or(&reduction.group, |hybrid| &hybrid.replicas);
        let (group, len) = (self.memory.compute.next_call(replicas), reduction.gathered_len());
        self.make_room(len + self.all[index].result.words_to_take())?;
        let (bucket, memory) = (&mut self.all[index], &self.memory);
        let own = bucket.result.take(memory, false)?.wait(&memory.offload)?;
        let (mut own, mut whole) = (own.on_device(&memory.offload)?, memory.empty(len)?);
        [&own, &whole].into_iter().try_for_each(|values| tensor(values).mark_ready())?;
        let gather = async move || {
            all_gather_into(&group, &mut own, &mut whole).await.map(|()| (own, whole))
        };
        let (_, whole) = self.lane.run(gather).wait()?;
        let place = bucket.gathered.as_mut().ok_or(Error::Closed)?;
        if let Some(storing) = place.put(&memory.offload, Open::Device(whole))? {
            self.flights.push(Flight::Leaving(storing), len);
        }
        Ok(())
    }
}

impl Reducer {
    /// The sum of the squares of all ranks' slices, for the variables that are `counted`. This is a collective.
    pub(super) fn exact_squares(&self, counted: impl Fn(usize) -> bool) -> Result<f64> {
        let terms = self.counted_results(counted).filter_map(|(_, it)| it.squares.as_ref());
        let own = self.compute().kernels.exact_total(&Vec::from_iter(terms))?.0.map(u64::from);
        let sum = move |group: Group| {
            group.named("the gradient's norm").all_reduce(own.to_vec(), ReduceOp::Sum)
        };
        let digits = self.buckets.call(sum).wait()?;
        Ok(ExactSquares::carried(std::array::from_fn(|place| digits[place])).to_f64())
    }
}
