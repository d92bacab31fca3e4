//! The reductions and transfers of gradients that have started, and what becomes of their results.

use std::collections::VecDeque;
use std::ops::Range;

use futures_util::FutureExt;
use rankwise_actors::offload::{OnDevice, Source, Storing, tensor_mut};

use super::buckets::Buckets;
use super::fusion::ranges;
use super::reduction::Contents;
use super::tiered::{Open, Tiered};
use crate::{Pending, Result};

pub(super) enum Flight {
    /// The reduction of some buckets, with its input.
    Reducing(Range<usize>, Pending<Contents>, Source),
    /// Values on their way off the device.
    Leaving(Storing),
}

pub(super) struct Flights {
    /// Oldest first, each with the number of its values.
    queue: VecDeque<(Flight, usize)>,
    /// The values of all.
    len: usize,
    /// The room on the device that taking a reduction's result may need.
    reserve: usize,
}

impl Flights {
    pub(super) fn new(reserve: usize) -> Self {
        Self { queue: VecDeque::new(), len: 0, reserve }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push(&mut self, flight: Flight, len: usize) {
        self.len += len;
        self.queue.push_back((flight, len));
    }

    fn remove(&mut self, place: usize) -> Option<Flight> {
        let (flight, len) = self.queue.remove(place)?;
        self.len -= len;
        Some(flight)
    }

    /// The place of the oldest reduction, or else of the oldest transfer.
    fn oldest(&self, is_reduction: bool) -> Option<usize> {
        self.queue.iter().position(|(it, _)| matches!(it, Flight::Reducing(..)) == is_reduction)
    }

    fn reduces(&self, bucket: usize) -> bool {
        self.queue
            .iter()
            .any(|(it, _)| matches!(it, Flight::Reducing(pack, ..) if pack.contains(&bucket)))
    }
}

impl Buckets {
    /// Waits for the oldest flight and takes its result. It says whether there was one.
    pub(super) fn settle_one(&mut self) -> Result<bool> {
        self.settle(Some(0))
    }

    fn settle(&mut self, place: Option<usize>) -> Result<bool> {
        match place.and_then(|place| self.flights.remove(place)) {
            None => return Ok(false),
            Some(Flight::Leaving(storing)) => self.memory.offload.finish(storing)?,
            Some(Flight::Reducing(pack, reduced, source)) => {
                let contents = reduced.wait()?;
                drop(source);
                self.take_result(pack, contents)?;
            }
        }
        Ok(true)
    }

    /// Takes the oldest reductions that have ended, and the oldest transfers. It does not block.
    pub(super) fn settle_ended(&mut self) -> Result<()> {
        for is_reduction in [true, false] {
            while let Some(place) = self.flights.oldest(is_reduction) {
                let ended = match &mut self.flights.queue[place].0 {
                    Flight::Reducing(_, reduced, _) => {
                        reduced.now_or_never().map(|it| it.map(Some))
                    }
                    Flight::Leaving(it) => {
                        (&mut it.pending).now_or_never().map(|it| it.map(|()| None))
                    }
                };
                let Some(ended) = ended else { break };
                if let (Some(Flight::Reducing(pack, ..)), Some(contents)) =
                    (self.flights.remove(place), ended?)
                {
                    self.take_result(pack, contents)?;
                }
            }
        }
        Ok(())
    }

    /// Before this step's first reduction, frees the oldest of the weights that the last update has left
    /// on their way off the device.
    pub(super) fn free_oldest_weights(&mut self) -> Result<()> {
        let is_before_reductions = self.finished == 0 && self.flights.oldest(true).is_none();
        self.settle(is_before_reductions.then_some(0)).map(drop)
    }

    /// With streams and room, fetches an offloaded result that is complete so far. It gives its length.
    pub(super) fn prefetch_result(&mut self, index: usize) -> Result<usize> {
        let (bucket, memory) = (&mut self.all[index], &self.memory);
        let len = bucket.result.words_to_take();
        let is_due = memory.compute.has_streams && bucket.has_result && len > 0;
        if !is_due || memory.room() < len + self.flights.reserve || self.flights.reduces(index) {
            return Ok(0);
        }
        bucket.earlier = Some(bucket.result.take(memory, false)?);
        Ok(len)
    }

    fn take_result(&mut self, pack: Range<usize>, contents: Contents) -> Result<()> {
        let (bucket, Contents { dense, on_host, compression, .. }) =
            (&mut self.all[pack.start], contents);
        bucket.compression = Some(compression);
        self.finished += pack.len();
        let Some(mut reduced) = dense else {
            bucket.rows = on_host;
            return Ok(());
        };
        if bucket.reduction.is_packed() {
            *tensor_mut(&mut reduced) = self.memory.kernels().upload(on_host.values.into())?;
        }
        if pack.len() == 1 {
            return self.accumulate(pack.start, reduced);
        }
        let lens =
            Vec::from_iter(self.all[pack.clone()].iter().map(|it| it.reduction.result_len()));
        for (index, columns) in pack.zip(ranges(lens)) {
            self.make_room_for_result(columns.len())?;
            self.accumulate(index, self.memory.unfuse(&reduced, 1, columns)?)?;
        }
        Ok(())
    }

    /// The sum of a bucket's earlier rounds, or zeros.
    fn earlier_sum(&mut self, index: usize) -> Result<Open> {
        if !self.all[index].has_result {
            let len = self.all[index].reduction.result_len();
            self.make_room_for_result(len)?;
            return self.memory.zeros(len).map(Open::Device);
        }
        let earlier = self.all[index].earlier.take();
        if self.memory.compute.has_streams && earlier.is_none() {
            self.make_room_for_result(self.all[index].result.words_to_take())?;
        }
        let earlier =
            earlier.map_or_else(|| self.all[index].result.take(&self.memory, false), Ok)?;
        earlier.wait(&self.memory.offload)
    }

    /// Adds a round's result to the step's. That of an ordered round has a row from each rank.
    fn accumulate(&mut self, index: usize, reduced: OnDevice) -> Result<()> {
        let (is_ordered, mut sum) = (self.memory.compute.is_ordered, Open::Device(reduced));
        // Ordered sums start from +0, so that the zeros of a rank with no micro-batch change no sign.
        if self.all[index].has_result || is_ordered {
            let mut earlier = self.earlier_sum(index)?;
            let (memory, offload) = (&self.memory, &self.memory.offload);
            let reduced = match (&earlier, sum) {
                (Open::Host(_), Open::Device(it)) => {
                    Open::Host(offload.wait(offload.download(it))?)
                }
                (_, reduced) => reduced,
            };
            for start in (0..reduced.len()).step_by(earlier.len().max(1)) {
                let row = reduced.view().columns(start..start + earlier.len());
                memory.kernels_for(&earlier).add(row, earlier.view_mut())?;
            }
            sum = earlier;
        }
        let (bucket, memory, len) = (&mut self.all[index], &self.memory, sum.len());
        bucket.has_result = true;
        if let Tiered::Away(_) = bucket.result {
            let kernels = memory.kernels_for(&sum);
            bucket.squares = Some(match is_ordered {
                true => kernels.exact_squares(sum.view())?,
                false => kernels.sum_of_squares(&[sum.view()])?,
            });
        }
        if let Some(storing) = bucket.result.put(&memory.offload, sum)? {
            self.flights.push(Flight::Leaving(storing), len);
        }
        Ok(())
    }

    /// Waits for gradients to leave the device, until it has room for `len` values or none are left.
    pub(super) fn make_room(&mut self, len: usize) -> Result<()> {
        while self.memory.room() < len.saturating_add(self.flights.reserve) && self.settle_one()? {}
        Ok(())
    }

    /// Makes room while a result is being taken. It takes no later one, which may be of the same bucket
    /// and must be added after it.
    fn make_room_for_result(&mut self, len: usize) -> Result<()> {
        while self.memory.room() < len && self.settle(self.flights.oldest(false))? {}
        Ok(())
    }
}
