//! Brings a variable's weights together for one use, ahead of time where the last pass shows how.

use std::collections::VecDeque;
use std::sync::Arc;

use rankwise_actors::lane::Lane;
use rankwise_actors::offload::{Urgency, tensor, tensor_mut};
use rankwise_engine::compute::{Kernels, Tensor, View};

use super::ParamStore;
use super::tiered::Tiered;
use crate::offload::{Fetch, OnDevice};
use crate::{DType, Error, Group, Pending, Result};

/// A pass of more uses is not prefetched beyond them.
const MAX_USES: usize = 1 << 20;

/// A variable's weights for one use, which later steps leave as they are. Dropping them frees their room.
#[derive(Clone)]
pub(crate) enum Unsharded {
    /// The first values of a buffer's words.
    Leased(Arc<OnDevice>, DType, [usize; 2]),
    /// A copy that is outside the device's budget.
    Apart(Arc<Tensor>),
}

impl Unsharded {
    /// They are a matrix.
    pub(crate) fn view(&self) -> Result<View<'_>> {
        match self {
            Self::Leased(words, dtype, shape) => tensor(words).view().prefix_as(*dtype, *shape),
            Self::Apart(copy) => Ok(copy.view()),
        }
    }

    /// Those that [`ParamStore::unshard_to_host`] has given.
    pub(crate) fn as_slice(&self) -> &[f32] {
        self.view().and_then(View::host).unwrap_or_default()
    }
}

impl From<Tensor> for Unsharded {
    fn from(copy: Tensor) -> Self {
        Self::Apart(Arc::new(copy))
    }
}

pub(super) struct Gathers {
    pub(super) group: Group,
    /// Runs the group's calls in order while the caller computes.
    pub(super) lane: Lane,
    /// The most bytes that are on their way ahead of their use.
    window: usize,
    /// The variables that travelled for the last pass that had any, and for this one, in order.
    foreseen: Vec<usize>,
    seen: Vec<usize>,
    /// Whether this pass has so far been like the last.
    is_as_foreseen: bool,
    /// The next of `foreseen`, each with its bytes.
    ahead: VecDeque<(Fetch, usize)>,
}

impl Gathers {
    pub(super) fn new(group: Group, window: usize) -> Self {
        let (foreseen, seen, ahead) = Default::default();
        Self {
            lane: Lane::new(group.runtime()),
            group,
            window,
            foreseen,
            seen,
            is_as_foreseen: true,
            ahead,
        }
    }

    fn discard_ahead(&mut self) -> Result<()> {
        self.ahead.drain(..).try_for_each(|(fetch, _)| fetch.discard())
    }
}

impl ParamStore {
    /// A variable's present weights on the device, in the type that ops compute in. At stage 3 this is a
    /// collective. It blocks until they are there.
    pub(crate) fn unshard(&mut self, variable: usize) -> Result<Unsharded> {
        let shape = self.reducer.variable(variable, "a gather")?.matrix();
        let (sharding, precision) = (self.params[variable].sharding, self.compute().precision);
        if self.plan.is_remote(variable) {
            let (pulled, kernels) = (self.pulled(variable)?, self.memory.kernels());
            if kernels.gpu().is_none() && precision == DType::F32 {
                return Ok(pulled.clone());
            }
            return Ok(kernels
                .upload(self.compute().host.cast(pulled.view()?, precision)?)?
                .into());
        }
        let words = match &self.params[variable].working {
            Tiered::Device(_, Some(words)) if !sharding.travels() => words.clone(),
            _ => {
                self.check_health()?;
                let fetched = self.next_fetch(variable).and_then(Fetch::wait);
                Arc::new(self.or_fail(fetched)?)
            }
        };
        let stored = Unsharded::Leased(words, sharding.dtype, shape);
        let widened = sharding.is_widened.then(|| self.widen(stored.view()?, sharding.padded()));
        Ok(match self.or_fail(widened.transpose())? {
            Some(wide) => Unsharded::Leased(Arc::new(wide), DType::F32, shape),
            None => stored,
        })
    }

    /// Does as [`unshard`](Self::unshard), and gives them as `f32` on the host.
    pub(crate) fn unshard_to_host(&mut self, variable: usize) -> Result<Unsharded> {
        let weights = self.unshard(variable)?;
        match weights.view()?.host::<f32>() {
            Ok(_) => Ok(weights),
            Err(_) => Ok(Tensor::from(self.compute().to_vec(weights.view()?)?).into()),
        }
    }

    fn widen(&mut self, narrow: View<'_>, len: usize) -> Result<OnDevice> {
        self.reducer.buckets.make_room(len)?;
        let mut wide = self.memory.empty(len)?;
        let values = tensor_mut(&mut wide).view_mut().prefix_as(DType::F32, narrow.shape())?;
        self.memory.kernels().copy(narrow, values).map(|()| wide)
    }

    /// Takes or starts the fetch for this use, and starts those that the window has room for.
    fn next_fetch(&mut self, variable: usize) -> Result<Fetch> {
        let gathers = &mut self.gathers;
        gathers.is_as_foreseen &= gathers.foreseen.get(gathers.seen.len()) == Some(&variable);
        if gathers.seen.len() < MAX_USES {
            gathers.seen.push(variable);
        }
        if !gathers.is_as_foreseen {
            gathers.discard_ahead()?;
        }
        let fetch = match self.gathers.ahead.pop_front() {
            Some((fetch, _)) => fetch,
            None => self.start_fetch(variable, None)?,
        };
        let mut bytes_ahead: usize = self.gathers.ahead.iter().map(|(_, bytes)| bytes).sum();
        while let Gathers { is_as_foreseen: true, foreseen, seen, ahead, window, .. } =
            &self.gathers
            && let Some(&next) = foreseen.get(seen.len() + ahead.len())
            && let bytes = self.params[next].sharding.fetch_words() * size_of::<f32>()
            && bytes_ahead + bytes <= *window
        {
            let prefetch = self.start_fetch(next, Some(Urgency::default()))?;
            self.gathers.ahead.push_back((prefetch, bytes));
            bytes_ahead += bytes;
        }
        Ok(fetch)
    }

    fn start_fetch(&mut self, variable: usize, urgency: Option<Urgency>) -> Result<Fetch> {
        let sharding = self.params[variable].sharding;
        self.reducer.buckets.make_room(sharding.fetch_words())?;
        let own = match &self.params[variable].working {
            Tiered::Away(place) => self
                .memory
                .offload
                .prefetch(place, urgency.clone().unwrap_or_else(Urgency::needed))?,
            Tiered::Device(_, words) => {
                self.ready_now(self.memory.copy_of(words.as_ref().ok_or(Error::Closed)?)?)
            }
        };
        let whole = if sharding.is_gathered { self.all_gather(variable, own)? } else { own };
        Ok(Fetch::new(whole, urgency, self.gathers.group.runtime()))
    }

    pub(super) fn ready_now(&self, values: OnDevice) -> Pending<OnDevice> {
        let (promise, pending) = self.gathers.group.runtime().promise();
        promise.resolve(Ok(values));
        pending
    }

    /// All ranks' shards of a working copy, end to end.
    pub(super) fn all_gather(
        &self,
        variable: usize,
        own: Pending<OnDevice>,
    ) -> Result<Pending<OnDevice>> {
        let sharding = self.params[variable].sharding;
        let mut whole = self.memory.empty(sharding.shard_words() * sharding.parts)?;
        let group = self.gathers.group.named(self.variables[variable].name.as_str());
        Ok(self.gathers.lane.run(async move || {
            let mut own = own.await?;
            let group = group.room((own.len() + whole.len()) * size_of::<f32>()).await;
            let [input, output] =
                [&mut own, &mut whole].map(|it| std::mem::take(tensor_mut(it)).typed::<f32>());
            *tensor_mut(&mut whole) = group.all_gather(input, output).await?.1.tensor();
            Ok(whole)
        }))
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
            let group = self.gathers.group.named("the end of a pass");
            drop(self.gathers.lane.run(async move || group.room(0).await.barrier().await));
        }
        Ok(())
    }
}
