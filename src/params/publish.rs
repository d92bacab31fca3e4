//! Takes updated state back to its tiers, and new working copies to the other ranks.

use std::collections::VecDeque;

use rankwise_actors::offload::{OnDevice, Storing, tensor};

use super::fusion::ranges;
use super::gathers::Gather;
use super::tiered::{Memory, Open, Tiered};
use super::{ParamStore, flights};
use crate::{DType, Result};

/// What is still on its way after some updates, while the next are computed.
#[derive(Default)]
pub(super) struct Publisher {
    /// Oldest first, each with its words.
    flights: VecDeque<(Flight, usize)>,
    /// The new shards of the variables that will share the next all-gather.
    pack: Vec<(usize, OnDevice)>,
    /// The room that used gradients have left on the device. New weights may wait there for their
    /// downloads, beyond the window and into the next forward pass.
    pub(super) freed: usize,
}

enum Flight {
    Storing(Storing),
    /// The working copies of these variables.
    Gathering(Vec<usize>, Gather),
}

impl Publisher {
    pub(super) fn put(&mut self, memory: &Memory, place: &mut Tiered, values: Open) -> Result<()> {
        let words = values.len();
        let storing = place.put(&memory.offload, values)?;
        self.flights.extend(storing.map(|storing| (Flight::Storing(storing), words)));
        Ok(())
    }
}

impl ParamStore {
    /// The room on the device that a variable's new working copy takes on its way.
    pub(super) fn words_to_publish(&self, variable: usize) -> usize {
        let sharding = self.params[variable].sharding;
        sharding.shard_words() + sharding.working_words() + 3 * self.windows.pack
    }

    /// Puts this rank's new shard of a working copy in its place, with the others' if the copy is whole.
    pub(super) fn publish(
        &mut self,
        variable: usize,
        own: Open,
        publisher: &mut Publisher,
    ) -> Result<()> {
        let param = &mut self.params[variable];
        if !param.sharding.is_regathered() {
            return publisher.put(&self.memory, &mut param.working, own);
        }
        param.working.vacate();
        let (own, parts) = (own.on_device(&self.memory.offload)?, param.sharding.parts);
        let fits = |publisher: &Publisher, more: usize, limit: usize| {
            publisher.pack.iter().fold(more, |sum, (_, own)| sum + own.len()) * parts < limit
        };
        if !fits(publisher, own.len(), self.windows.pack) {
            self.gather_pack(publisher)?;
        }
        publisher.pack.push((variable, own));
        if fits(publisher, 0, self.windows.pack) { Ok(()) } else { self.gather_pack(publisher) }
    }

    fn gather_pack(&mut self, publisher: &mut Publisher) -> Result<()> {
        let (variables, mut shards): (Vec<_>, Vec<_>) = publisher.pack.drain(..).unzip();
        let Some(&first) = variables.first() else { return Ok(()) };
        let len = shards.iter().map(OnDevice::len).sum::<usize>();
        let words = len * self.params[first].sharding.parts;
        if self.compute().has_streams {
            self.make_room(publisher, words + if shards.len() > 1 { len } else { 0 }, 0)?;
        }
        let own = match shards.len() {
            1 => shards.swap_remove(0),
            _ => self.memory.fuse(
                &Vec::from_iter(shards.iter().map(|it| tensor(it).view())),
                1,
                DType::F32,
            )?,
        };
        let gather = self.all_gather(first, self.ready_now(own)?, len)?;
        publisher.flights.push_back((Flight::Gathering(variables, gather), len + words));
        Ok(())
    }

    /// Waits for the oldest flight, and says whether there was one.
    fn finish_oldest(&mut self, publisher: &mut Publisher) -> Result<bool> {
        let (variables, Gather { whole, source }) = match publisher.flights.pop_front() {
            None => return Ok(false),
            Some((Flight::Storing(storing), _)) => {
                return self.memory.offload.finish(storing).map(|()| true);
            }
            Some((Flight::Gathering(variables, gather), _)) => (variables, gather),
        };
        // The update goes on after a failure, so that the shards are all of one step.
        let Ok(whole) = self.or_fail(whole.wait()) else { return Ok(true) };
        drop(source);
        if let [only] = variables[..] {
            publisher.put(&self.memory, &mut self.params[only].working, Open::Device(whole))?;
            return Ok(true);
        }
        let lens =
            Vec::from_iter(variables.iter().map(|&it| self.params[it].sharding.shard_words()));
        for (variable, columns) in variables.into_iter().zip(ranges(lens)) {
            let param = &mut self.params[variable];
            let own = self.memory.unfuse(&whole, param.sharding.parts, columns)?;
            publisher.put(&self.memory, &mut param.working, Open::Device(own))?;
        }
        Ok(true)
    }

    /// Waits for flights until the device has room for `words`, or only `kept` are left.
    pub(super) fn make_room(
        &mut self,
        publisher: &mut Publisher,
        words: usize,
        kept: usize,
    ) -> Result<()> {
        while self.memory.room() < words
            && publisher.flights.len() > kept
            && self.finish_oldest(publisher)?
        {}
        Ok(())
    }

    /// Waits for flights until the rest fit their window.
    pub(super) fn trim(&mut self, publisher: &mut Publisher) -> Result<()> {
        let words = |publisher: &Publisher| {
            publisher.flights.iter().map(|(_, words)| words.max(&1)).sum::<usize>()
        };
        while words(publisher) > self.windows.update + publisher.freed
            && self.finish_oldest(publisher)?
        {}
        Ok(())
    }

    pub(super) fn finish_publishing(&mut self, mut publisher: Publisher) -> Result<()> {
        self.gather_pack(&mut publisher)?;
        if publisher.freed > 0 {
            for (flight, words) in std::mem::take(&mut publisher.flights) {
                match flight {
                    Flight::Storing(storing) => {
                        self.reducer.buckets.flights.push(flights::Flight::Leaving(storing), words)
                    }
                    gather => publisher.flights.push_back((gather, words)),
                }
            }
        }
        while self.finish_oldest(&mut publisher)? {}
        Ok(())
    }
}
