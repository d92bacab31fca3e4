//! Brings weights to the device and together, ahead of their use where the last pass shows how.

use std::collections::VecDeque;
use std::ops::Range;

use rankwise_actors::lane::Lane;
use rankwise_actors::offload::{Source, Urgency, tensor, tensor_mut};
use rankwise_engine::pack::first_pack;

use super::ParamStore;
use super::fusion::ranges;
use super::tiered::Tiered;
use crate::offload::{Fetch, OnDevice};
use crate::{DType, Error, Group, Pending, Result};

/// A pass of more uses is not prefetched beyond them.
const MAX_USES: usize = 1 << 20;

pub(super) struct Gathers {
    pub(super) group: Group,
    /// Runs the group's calls in order while the caller computes.
    pub(super) lane: Lane,
    /// The variables that travelled for the last pass that had any, and for this one, in order.
    foreseen: Vec<usize>,
    seen: Vec<usize>,
    /// Whether this pass has so far been like the last.
    is_as_foreseen: bool,
    /// The next of `foreseen`.
    ahead: VecDeque<Prefetch>,
}

/// The weights for one use, or for several that share a call.
struct Prefetch {
    arrival: Arrival,
    /// For each use that is yet to come, its columns of the fused buffer.
    uses: VecDeque<Range<usize>>,
    /// The room that it takes.
    words: usize,
}

enum Arrival {
    Coming(Fetch, Source),
    Here(OnDevice),
}

/// An all-gather, and this rank's part of it.
pub(super) struct Gather {
    pub(super) whole: Pending<OnDevice>,
    pub(super) source: Source,
}

impl Gathers {
    pub(super) fn new(group: Group) -> Self {
        let (foreseen, seen, ahead) = Default::default();
        Self {
            lane: Lane::new(group.runtime()),
            group,
            foreseen,
            seen,
            is_as_foreseen: true,
            ahead,
        }
    }

    fn discard_ahead(&mut self) -> Result<()> {
        self.ahead.drain(..).try_for_each(|prefetch| match prefetch.arrival {
            Arrival::Coming(fetch, _source) => fetch.discard(),
            Arrival::Here(_) => Ok(()),
        })
    }
}

/// Fills `whole` with each rank's `own`, once the group has room for the call.
pub(super) async fn all_gather_into(
    group: &Group,
    own: &mut OnDevice,
    whole: &mut OnDevice,
) -> Result<()> {
    let group = group.room((own.len() + whole.len()) * size_of::<f32>()).await;
    let [input, output] =
        [&mut *own, &mut *whole].map(|it| std::mem::take(tensor_mut(it)).typed::<f32>());
    let (input, output) = group.all_gather(input, output).await?;
    (*tensor_mut(own), *tensor_mut(whole)) = (input.tensor(), output.tensor());
    Ok(())
}

impl ParamStore {
    /// The words of a variable's whole working copy. It starts the prefetches that the window has room for.
    pub(super) fn fetch(&mut self, variable: usize) -> Result<OnDevice> {
        let gathers = &mut self.gathers;
        gathers.is_as_foreseen &= gathers.foreseen.get(gathers.seen.len()) == Some(&variable);
        if gathers.seen.len() < MAX_USES {
            gathers.seen.push(variable);
        }
        if !gathers.is_as_foreseen {
            gathers.discard_ahead()?;
        }
        let Prefetch { arrival, mut uses, words } = match self.gathers.ahead.pop_front() {
            Some(prefetch) => prefetch,
            None => self.start_fetch(&[variable], None)?,
        };
        let (columns, parts) =
            (uses.pop_front().unwrap_or_default(), self.params[variable].sharding.parts);
        let is_fused = columns.start > 0 || !uses.is_empty();
        self.prefetch(uses.len(), if is_fused { words } else { 0 })?;
        let whole = match arrival {
            Arrival::Coming(fetch, _source) => fetch.wait()?,
            Arrival::Here(whole) => whole,
        };
        // Weights left in the order in which they now come back, so the oldest have arrived.
        self.reducer.buckets.free_oldest_weights()?;
        if !is_fused {
            return Ok(whole);
        }
        self.reducer.buckets.make_room(parts * columns.len())?;
        let own = self.memory.unfuse(&whole, parts, columns)?;
        if !uses.is_empty() {
            self.gathers.ahead.push_front(Prefetch { arrival: Arrival::Here(whole), uses, words });
        }
        Ok(own)
    }

    /// Fills the window, of which the present use's pack takes some `uses` and `words`.
    fn prefetch(&mut self, mut uses: usize, mut words: usize) -> Result<()> {
        for ahead in &self.gathers.ahead {
            (uses, words) = (uses + ahead.uses.len(), words + ahead.words);
        }
        while let Gathers { is_as_foreseen: true, foreseen, seen, .. } = &self.gathers
            && let Some(coming @ [_, ..]) = foreseen.get(seen.len() + uses..)
            && let pack = self.first_pack(coming).to_vec()
            && words + self.fetch_words(&pack) <= self.windows.prefetch
        {
            let prefetch = self.start_fetch(&pack, Some(Urgency::default()))?;
            (uses, words) = (uses + pack.len(), words + prefetch.words);
            self.gathers.ahead.push_back(prefetch);
        }
        Ok(())
    }

    /// The first of some uses, and those that share its call. Offloaded shards travel alone, since fusing
    /// them would make the device wait for their copies.
    fn first_pack<'a>(&self, uses: &'a [usize]) -> &'a [usize] {
        // One copy rounds all shards of a pack, or none.
        let is_rounded = |variable: usize| self.params[variable].sharding.is_rounded_late;
        let alike =
            uses.iter().take_while(|&&variable| is_rounded(variable) == is_rounded(uses[0]));
        let words = alike.map(|&variable| match &self.params[variable].working {
            Tiered::Device(..) => self.params[variable].sharding.fetch_words(),
            Tiered::Away(_) => usize::MAX,
        });
        &uses[..first_pack(words, self.windows.pack.min(self.windows.prefetch / 2))]
    }

    fn fetch_words(&self, pack: &[usize]) -> usize {
        pack.iter().map(|&variable| self.params[variable].sharding.fetch_words()).sum()
    }

    fn start_fetch(&mut self, pack: &[usize], urgency: Option<Urgency>) -> Result<Prefetch> {
        let (words, sharding) = (self.fetch_words(pack), self.params[pack[0]].sharding);
        self.reducer.buckets.make_room(words)?;
        let own = match &self.params[pack[0]].working {
            Tiered::Away(place) => self
                .memory
                .offload
                .prefetch(place, urgency.clone().unwrap_or_else(Urgency::needed))?,
            Tiered::Device(..) => {
                let shard =
                    |&variable: &usize| self.params[variable].working.view().ok_or(Error::Closed);
                let shards = pack.iter().map(shard).collect::<Result<Vec<_>>>()?;
                // Otherwise they are words, which are copied as they are.
                let dtype = if sharding.is_rounded_late { sharding.dtype } else { DType::F32 };
                self.ready_now(self.memory.fuse(&shards, 1, dtype)?)?
            }
        };
        let lens = Vec::from_iter(pack.iter().map(|&it| self.params[it].sharding.shard_words()));
        let Gather { whole, source } = match sharding.is_gathered {
            true => self.all_gather(pack[0], own, lens.iter().sum())?,
            false => Gather { whole: own, source: Source::default() },
        };
        let fetch = Fetch::new(whole, urgency, self.gathers.group.runtime());
        Ok(Prefetch {
            arrival: Arrival::Coming(fetch, source),
            uses: ranges(lens).collect(),
            words,
        })
    }

    /// Values whose call need not wait for any later kernel.
    pub(super) fn ready_now(&self, values: OnDevice) -> Result<Pending<OnDevice>> {
        let (promise, pending) = self.gathers.group.runtime().promise();
        tensor(&values).mark_ready()?;
        promise.resolve(Ok(values));
        Ok(pending)
    }

    /// All ranks' `own` words, end to end. The call is named after `variable`.
    pub(super) fn all_gather(
        &self,
        variable: usize,
        own: Pending<OnDevice>,
        len: usize,
    ) -> Result<Gather> {
        let mut whole = self.memory.empty(len * self.params[variable].sharding.parts)?;
        tensor(&whole).mark_ready()?;
        let group = self.gathers.group.named(self.variables[variable].name.as_str());
        let (group, (sender, source)) =
            (self.compute().next_call(&group), self.memory.offload.source());
        let whole = self.gathers.lane.run(async move || {
            let mut own = own.await?;
            all_gather_into(&group, &mut own, &mut whole).await?;
            sender.send(own);
            Ok(whole)
        });
        Ok(Gather { whole, source })
    }

    /// Forgets a pass that had no backward pass, so that the next is prefetched like those before it.
    #[cfg(feature = "candle")]
    pub(crate) fn forget_pass(&mut self) -> Result<()> {
        self.gathers.seen.clear();
        let ended = self.end_pass();
        self.or_fail(ended)
    }

    pub(super) fn end_pass(&mut self) -> Result<()> {
        self.gathers.discard_ahead()?;
        if !self.gathers.seen.is_empty() {
            self.gathers.foreseen = std::mem::take(&mut self.gathers.seen);
        }
        self.gathers.is_as_foreseen = true;
        if self.stage == Some(3) {
            // A rank that wants more weights meets this call, and is told at once that the others do not.
            let group = self.gathers.group.between_hosts().named("the end of a pass");
            drop(self.gathers.lane.run(async move || group.room(0).await.barrier().await));
        }
        Ok(())
    }
}
